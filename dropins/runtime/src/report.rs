//! Callbacks that run on a thread of the user's, which subscribes to streams and then takes their
//! callbacks one by one. CANN calls them reports.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};

use crate::error::{Result, error};
use crate::host_task::{HostTask, POLL_INTERVAL};
use crate::queue::aborted;
use crate::{lock, thread, wait_until};

pub type Callback = Arc<dyn Fn() + Send + Sync>;

#[derive(Default)]
struct Inbox {
    /// The callbacks whose turn has come, with their numbers.
    due: VecDeque<(u64, Callback)>,
    posted: u64,
    /// The number of the last one that has run.
    done: u64,
    is_closed: bool,
}

/// The callbacks of one thread.
#[derive(Default)]
pub struct Subscriber {
    inbox: Mutex<Inbox>,
    changed: Condvar,
}

impl Subscriber {
    /// A task that hands `callback` to the thread, and if it `blocks` waits until it has run.
    pub fn task(self: Arc<Self>, callback: Callback, blocks: bool) -> HostTask {
        HostTask::new("callback", Vec::new(), move |run| {
            let mut inbox = lock(&self.inbox);
            inbox.posted += 1;
            let number = inbox.posted;
            inbox.due.push_back((number, callback.clone()));
            self.changed.notify_all();
            while inbox.done < number {
                if inbox.is_closed || run.should_stop() {
                    inbox.due.retain(|(due, _)| *due != number);
                    let left = error!(STREAM_NO_CB_REG, "its thread has unsubscribed");
                    return Err(if inbox.is_closed { left } else { aborted() });
                }
                if !blocks {
                    break;
                }
                let interval = Some(POLL_INTERVAL.as_millis() as u64);
                inbox = wait_until(&self.changed, inbox, interval, |it| it.done >= number);
            }
            Ok(())
        })
    }

    /// Runs the next callback on this thread, which is the subscriber's.
    pub fn process(&self, timeout_ms: Option<u64>) -> Result<()> {
        let is_ready = |inbox: &Inbox| inbox.is_closed || !inbox.due.is_empty();
        let mut inbox = wait_until(&self.changed, lock(&self.inbox), timeout_ms, is_ready);
        let (number, callback) = inbox.due.pop_front().ok_or_else(|| match inbox.is_closed {
            true => error!(THREAD_SUBSCRIBE, "this thread has been unsubscribed"),
            false => error!(REPORT_TIMEOUT, "no callback came in time"),
        })?;
        drop(inbox);
        thread::in_callback(|| callback());
        lock(&self.inbox).done = number;
        self.changed.notify_all();
        Ok(())
    }

    /// Wakes the thread, which has no stream left.
    pub fn close(&self) {
        lock(&self.inbox).is_closed = true;
        self.changed.notify_all();
    }
}
