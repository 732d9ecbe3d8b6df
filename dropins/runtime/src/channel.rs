//! TDT's channels of tensors and queues of bytes: bounded queues between the threads of a process.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::CString;
use std::sync::{Arc, Condvar, Mutex, Weak};

use crate::error::{Result, ensure, error};
use crate::{lock, wait_until};

pub const MAX_CAPACITY: usize = 8192;

struct Contents<T> {
    items: VecDeque<T>,
    is_stopped: bool,
}

pub struct Channel<T> {
    capacity: usize,
    contents: Mutex<Contents<T>>,
    changed: Condvar,
}

impl<T> Channel<T> {
    fn new(capacity: usize) -> Result<Self> {
        let is_valid = (2..=MAX_CAPACITY).contains(&capacity);
        ensure!(is_valid, INVALID_PARAM, "the capacity is {capacity}, not 2 to {MAX_CAPACITY}");
        let contents = Mutex::new(Contents { items: VecDeque::new(), is_stopped: false });
        Ok(Self { capacity, contents, changed: Condvar::new() })
    }

    fn wait_for_room(
        &self,
        timeout_ms: Option<u64>,
    ) -> Result<std::sync::MutexGuard<'_, Contents<T>>> {
        let has_room = |it: &Contents<T>| it.items.len() < self.capacity;
        let is_ready = |it: &Contents<T>| it.is_stopped || has_room(it);
        let contents = wait_until(&self.changed, lock(&self.contents), timeout_ms, is_ready);
        ensure!(!contents.is_stopped, INVALID_HANDLE, "it has been stopped");
        ensure!(has_room(&contents), QUEUE_FULL, "it is full");
        Ok(contents)
    }

    pub fn send(&self, item: T, timeout_ms: Option<u64>) -> Result<()> {
        self.wait_for_room(timeout_ms)?.items.push_back(item);
        self.changed.notify_all();
        Ok(())
    }

    /// Gives the oldest item to `take`. It stays if that fails.
    pub fn receive(
        &self,
        timeout_ms: Option<u64>,
        take: impl FnOnce(&mut T) -> Result<()>,
    ) -> Result<()> {
        let is_ready = |it: &Contents<T>| it.is_stopped || !it.items.is_empty();
        let mut contents = wait_until(&self.changed, lock(&self.contents), timeout_ms, is_ready);
        ensure!(
            !contents.is_stopped || !contents.items.is_empty(),
            INVALID_HANDLE,
            "it has been stopped"
        );
        take(contents.items.front_mut().ok_or_else(|| error!(QUEUE_EMPTY, "it is empty"))?)?;
        contents.items.pop_front();
        self.changed.notify_all();
        Ok(())
    }

    pub fn len(&self) -> usize {
        lock(&self.contents).items.len()
    }

    pub fn clear(&self) {
        lock(&self.contents).items.clear();
        self.changed.notify_all();
    }

    /// Wakes those who wait, and takes nothing more.
    pub fn stop(&self) {
        lock(&self.contents).is_stopped = true;
        self.changed.notify_all();
    }
}

pub struct Tensor {
    /// An `acltdtTensorType` and an `aclDataType`.
    pub kind: i32,
    pub data_type: i32,
    pub dims: Vec<i64>,
    pub address: usize,
    pub bytes: usize,
    /// The data, in words for their alignment, unless it is still the caller's.
    pub _copy: Vec<u64>,
}

impl Tensor {
    /// # Safety
    /// The data is readable.
    pub unsafe fn with_own_data(&self) -> Self {
        let mut copy = vec![0_u64; self.bytes.div_ceil(8)];
        // SAFETY: by the contract, and the copy is large enough.
        unsafe { copy.as_mut_ptr().cast::<u8>().copy_from(self.address as _, self.bytes) };
        let address = if self.bytes == 0 { 0 } else { copy.as_mut_ptr().expose_provenance() };
        Self { dims: self.dims.clone(), address, _copy: copy, ..*self }
    }
}

/// The handles of some tensors.
#[derive(Default)]
pub struct Dataset {
    pub items: Vec<usize>,
    /// Whether they have been received into it, and so go with it.
    pub owns_items: bool,
}

pub type TensorChannel = Channel<Vec<Tensor>>;

/// The channels that are open, by device and name.
#[derive(Default)]
pub struct Channels(Mutex<BTreeMap<(u32, CString), Weak<TensorChannel>>>);

impl Channels {
    /// Opens the channel with that name, or makes it.
    pub fn open(&self, device: u32, name: CString, capacity: usize) -> Result<Arc<TensorChannel>> {
        let (new, mut all) = (Arc::new(Channel::new(capacity)?), lock(&self.0));
        all.retain(|_, channel| channel.strong_count() != 0);
        Ok(all.entry((device, name)).or_insert(Arc::downgrade(&new)).upgrade().unwrap_or(new))
    }
}

/// The data and the user's data of one entry of a queue.
pub type Message = Arc<[Vec<u8>; 2]>;

#[derive(Default)]
struct Network {
    /// By id, with their names.
    queues: BTreeMap<u32, (CString, Arc<Channel<Message>>)>,
    /// From a source to a destination.
    routes: BTreeSet<(u32, u32)>,
    next_id: u32,
}

impl Network {
    fn queue(&self, id: u32) -> Result<Arc<Channel<Message>>> {
        let queue = self.queues.get(&id).map(|(_, queue)| queue.clone());
        queue.ok_or_else(|| error!(INVALID_QUEUE_ID, "there is no queue {id}"))
    }

    fn targets(&self, id: u32) -> impl Iterator<Item = u32> {
        self.routes.range((id, 0)..=(id, u32::MAX)).map(|&(_, to)| to)
    }

    /// The queues that routes lead to from `id`, and that one.
    fn reachable(&self, id: u32) -> BTreeSet<u32> {
        let (mut seen, mut next) = (BTreeSet::new(), vec![id]);
        while let Some(id) = next.pop() {
            if seen.insert(id) {
                next.extend(self.targets(id));
            }
        }
        seen
    }
}

/// Queues, and the routes by which what enters one goes on to others.
#[derive(Default)]
pub struct Queues(Mutex<Network>);

impl Queues {
    /// A name, unless it is empty, is given only once.
    pub fn create(&self, name: CString, depth: usize) -> Result<u32> {
        let network = &mut *lock(&self.0);
        let is_new = name.is_empty() || network.queues.values().all(|(other, _)| *other != name);
        ensure!(is_new, INVALID_PARAM, "there is a queue called {name:?} already");
        network.queues.insert(network.next_id, (name, Arc::new(Channel::new(depth)?)));
        network.next_id += 1;
        Ok(network.next_id - 1)
    }

    pub fn destroy(&self, id: u32) -> Result<()> {
        let mut network = lock(&self.0);
        let is_free = network.routes.iter().all(|&(from, to)| from != id && to != id);
        ensure!(is_free, INVALID_PARAM, "queue {id} is still part of a route");
        network.queue(id)?.stop();
        network.queues.remove(&id);
        Ok(())
    }

    pub fn get(&self, id: u32) -> Result<Arc<Channel<Message>>> {
        lock(&self.0).queue(id)
    }

    /// Adds `message` to each queue at which the routes from `id` end, once all have room.
    pub fn send(&self, id: u32, message: &Message, timeout_ms: Option<u64>) -> Result<()> {
        let network = lock(&self.0);
        let ends = network.reachable(id).into_iter().filter(|&it| network.targets(it).count() == 0);
        let ends: Vec<_> = ends.map(|end| network.queue(end)).collect::<Result<_>>()?;
        drop(network);
        let start = std::time::Instant::now();
        let left = || timeout_ms.map(|ms| ms.saturating_sub(start.elapsed().as_millis() as u64));
        loop {
            // They are locked in the order of their ids, and none is held during a wait.
            let rooms: Result<Vec<_>> = ends.iter().map(|end| end.wait_for_room(Some(0))).collect();
            if let Ok(rooms) = rooms {
                rooms.into_iter().for_each(|mut room| room.items.push_back(message.clone()));
                ends.iter().for_each(|end| end.changed.notify_all());
                return Ok(());
            }
            ends.iter().try_for_each(|end| end.wait_for_room(left()).map(drop))?;
        }
    }

    pub fn bind(&self, from: u32, to: u32) -> Result<()> {
        let mut network = lock(&self.0);
        network.queue(to)?;
        ensure!(network.queue(from)?.len() == 0, INVALID_PARAM, "queue {from} is not empty");
        let is_circle = network.reachable(to).contains(&from);
        ensure!(!is_circle, INVALID_PARAM, "a route from queue {from} to {to} would make a circle");
        network.routes.insert((from, to));
        Ok(())
    }

    pub fn unbind(&self, from: u32, to: u32) -> Result<()> {
        let was_bound = lock(&self.0).routes.remove(&(from, to));
        ensure!(was_bound, INVALID_PARAM, "there is no route from queue {from} to {to}");
        Ok(())
    }

    pub fn routes(&self) -> Vec<(u32, u32)> {
        lock(&self.0).routes.iter().copied().collect()
    }
}
