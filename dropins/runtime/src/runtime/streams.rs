//! Making, finding and destroying streams, and what concerns all streams of a context.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Instant;

use super::Runtime;
use crate::context::Context;
use crate::error::{Result, ensure, error};
use crate::handles::Handle;
use crate::report::Subscriber;
use crate::stream::{Options, Stream};
use crate::{lock, thread};

impl Runtime {
    fn tell_watchers(&self, stream: usize, is_new: bool) {
        let watchers: Vec<_> = lock(&self.stream_watchers).values().cloned().collect();
        watchers.iter().for_each(|watcher| watcher(stream, is_new));
    }

    pub fn create_stream(&'static self, options: Options) -> Result<usize> {
        let context = self.current()?;
        let made = self.streams.add(|handle| Ok(Stream::new(handle, &context, options, false)));
        made.inspect(|&handle| self.tell_watchers(handle, true))
    }

    fn default_stream(&self, context: &Arc<Context>) -> Result<usize> {
        let mut own = lock(&context.default_stream);
        ensure!(!context.is_destroyed.load(Relaxed), CONTEXT_NULL, "the context was destroyed");
        if *own != 0 {
            return Ok(*own);
        }
        let make = |handle| Ok(Stream::new(handle, context, Options::default(), true));
        let handle = self.streams.add(make)?;
        *own = handle;
        drop(own);
        self.tell_watchers(handle, true);
        Ok(handle)
    }

    /// The stream that `handle` names; null names the default one.
    #[inline]
    pub fn stream(&'static self, handle: impl Handle) -> Result<Arc<Stream>> {
        let handle = handle.number();
        thread::check_outside_callback()?;
        self.streams.get(if handle == 0 { self.default_stream(&self.current()?)? } else { handle })
    }

    /// Like [`Self::stream`], for adding a task, which only the stream's own context may do.
    #[inline]
    pub fn own_stream(&'static self, handle: impl Handle) -> Result<Arc<Stream>> {
        let (stream, chosen) = (self.stream(handle)?, thread::context());
        if chosen != 0 && chosen != stream.context.handle {
            let (here, there) = (self.current()?.device, stream.context.device);
            return Err(error!(
                STREAM_CONTEXT,
                "the stream belongs to a context on device {there}, and this thread is in another, \
                 on device {here}"
            ));
        }
        Ok(stream)
    }

    pub fn destroy_stream(&self, handle: usize, is_forced: bool) -> Result<()> {
        thread::check_outside_callback()?;
        let stream = self.streams.get(handle)?;
        stream.check_not_capturing("be destroyed")?;
        ensure!(!stream.is_bound(), STREAM_MODEL, "the stream is still bound to a model");
        if !is_forced {
            stream.queue.wait(None)?;
        }
        self.tell_watchers(handle, false);
        self.close(&[self.streams.remove(handle)?]);
        Ok(())
    }

    pub(super) fn close_streams(&self, is_wanted: impl Fn(&Stream) -> bool) {
        self.streams.find(&is_wanted).iter().for_each(|it| self.tell_watchers(it.handle, false));
        self.close(&self.streams.remove_if(is_wanted));
    }

    fn close(&self, streams: &[Arc<Stream>]) {
        self.epoch.fetch_add(1, Release);
        Stream::close_all(streams);
        for stream in streams {
            self.unsubscribe(stream);
            lock(&self.acl.updates).remove(&stream.handle);
        }
    }

    /// Synchronises every stream of this thread's context, and gives the first failure.
    pub fn synchronize_context(&'static self, timeout_ms: Option<u64>) -> Result<()> {
        thread::check_outside_callback()?;
        let (context, start) = (self.current()?.handle, Instant::now());
        let left = || timeout_ms.map(|ms| ms.saturating_sub(start.elapsed().as_millis() as u64));
        let streams = self.streams.find(|stream| stream.context.handle == context);
        // A timeout must not take the failure of a stream that has ended, and then hide it.
        for stream in streams.iter().filter(|stream| stream.model().is_none()) {
            let (id, ms) = (stream.queue.id, timeout_ms.unwrap_or_default());
            let has_ended = stream.queue.wait(left())?;
            ensure!(has_ended, STREAM_SYNC_TIMEOUT, "stream {id} was still busy after {ms} ms");
        }
        let outcomes: Vec<_> = streams.iter().map(|stream| stream.synchronize(left())).collect();
        outcomes.into_iter().collect()
    }

    /// Sets the failure mode of `stream`, and so of all plain streams of its context.
    pub fn set_failure_mode(&self, stream: &Stream, mode: u64) -> Result<()> {
        ensure!(mode <= 1, PARAM_INVALID, "the failure mode is {mode}; it must be 0 or 1");
        ensure!(!stream.is_bound(), STREAM_MODEL, "a model always stops at a failure");
        if stream.context.stops_at_failure.swap(mode == 1, Relaxed) != (mode == 1) {
            let context = stream.context.handle;
            for it in self.streams.find(|it| it.context.handle == context && !it.is_bound()) {
                it.queue.stops_at_failure.store(mode == 1, Relaxed);
                it.queue.unchain();
            }
        }
        Ok(())
    }

    /// The callbacks of the thread that the user calls `thread`, if it has a stream.
    pub fn subscriber(&self, thread: u64) -> Option<Arc<Subscriber>> {
        lock(&self.subscribers).get(&thread).map(|(subscriber, _)| subscriber.clone())
    }

    pub fn subscribe(&self, stream: &Stream, thread: u64) -> Result<()> {
        let mut own = lock(&stream.attributes.subscriber);
        ensure!(own.is_none(), STREAM_SUBSCRIBE, "a thread has subscribed to the stream already");
        let mut subscribers = lock(&self.subscribers);
        let (subscriber, streams) = subscribers.entry(thread).or_default();
        *streams += 1;
        *own = Some((thread, subscriber.clone()));
        Ok(())
    }

    pub fn unsubscribe(&self, stream: &Stream) {
        let Some((thread, subscriber)) = lock(&stream.attributes.subscriber).take() else { return };
        let mut subscribers = lock(&self.subscribers);
        subscribers.entry(thread).and_modify(|(_, streams)| *streams -= 1);
        if subscribers.get(&thread).is_some_and(|(_, streams)| *streams == 0) {
            subscribers.remove(&thread);
            subscriber.close();
        }
    }
}
