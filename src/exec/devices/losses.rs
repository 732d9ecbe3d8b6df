//! Bytes whose only copy has gone with a chip, or could not be copied out.
//!
//! A task that reads them fails. So does the next wait of the client whose task has written them,
//! since it would let the caller read them. From then on they are the caller's again, as the outputs
//! of a failed task are, but a task that was submitted before that report still fails. Resident
//! bytes are reported by no wait, so they stay lost until they are overwritten or called home.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::Shared;
use super::copies::Copies;
use super::task::{calls_back, epoch_of};
use crate::error::error;
use crate::graph::tile::Tile;
use crate::graph::{Client, Label, Node, Table};
use crate::memory::directory::Residence;
use crate::{Error, Result};

/// The most losses that are remembered after they have been reported.
const MOST_REPORTED: usize = 4096;
/// How many of the nodes around a writer are remembered, besides the outermost.
const NEAREST_ANCESTORS: usize = 4;
const NOT_REPORTED: u32 = u32::MAX;

/// The task that has written some bytes.
#[derive(Clone, Copy)]
pub(super) struct Writer {
    label: Label,
    /// From its parent outwards, and then zeros.
    ancestors: [u64; NEAREST_ANCESTORS],
    /// Its outermost ancestor, or itself.
    root: u64,
    client: Client,
    /// Whether a callback or a notification of its own tells of its end.
    calls_back: bool,
}

impl PartialEq for Writer {
    fn eq(&self, other: &Self) -> bool {
        self.label.id == other.label.id
    }
}

/// Whose failure that of `node` would be in the end.
pub(super) fn client_of(node: &Node) -> Client {
    let mut clients = node.lineage().map(|it| it.order().client);
    clients.find(|&client| client != Client::NONE).unwrap_or(Client::NONE)
}

impl Writer {
    pub(super) fn of(node: &Node) -> Self {
        let (mut ancestors, around) = ([0; NEAREST_ANCESTORS], node.lineage().skip(1));
        ancestors.iter_mut().zip(around).for_each(|(id, ancestor)| *id = ancestor.id());
        let (root, client, calls_back) = (root_of(node), client_of(node), calls_back(node));
        Self { label: node.label(), ancestors, root, client, calls_back }
    }

    /// Whether it is known to be the node `id`, or nested in it.
    fn is_within(&self, id: u64) -> bool {
        id == self.label.id || id == self.root || self.ancestors.contains(&id)
    }
}

fn root_of(node: &Node) -> u64 {
    node.lineage().last().unwrap_or(node).id()
}

pub(super) struct Loss {
    error: Error,
    /// The epoch that began with its first report.
    reported: AtomicU32,
}

impl PartialEq for Loss {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Loss {
    /// The failure of a task that reads the bytes, and was submitted at `epoch`.
    pub(super) fn check(&self, epoch: u32) -> Result<()> {
        match epoch < self.reported.load(Relaxed) {
            true => Err(Error::new(self.error.kind(), format!("cannot run: {}", self.error))),
            false => Ok(()),
        }
    }
}

/// Who is about to let the caller read its buffers.
#[derive(Clone, Copy)]
pub(crate) enum Asker {
    /// A wait for this task, and the thread that waits.
    Task(u64, Client),
    /// The callback of this task, which has this client.
    Callback(u64, Client),
    /// A wait for the first task, inside the second.
    Inside(u64, u64),
    Job(Client),
    /// A drain by this thread, which began at this epoch.
    Drain(Client, u32),
    /// A change of the residence of these bytes.
    Bytes(Tile),
}

impl Asker {
    pub(crate) fn callback_of(node: &Node) -> Self {
        Self::Callback(node.id(), client_of(node))
    }
}

struct Record {
    loss: Arc<Loss>,
    writer: Writer,
    tile: Tile,
    /// Whether a wait of the writer's client has given it.
    is_known_to_client: bool,
}

#[derive(Default)]
pub(super) struct Losses {
    /// Oldest first.
    records: Vec<Record>,
    /// Rises with each report.
    pub(super) epoch: u32,
    /// By slot, the latest node that has passed the gate and its client. A wait knows only the id.
    clients: Vec<(u64, Client)>,
}

impl Losses {
    pub(super) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub(super) fn note_client(&mut self, node: &Node) {
        let slot = Table::index_of(node.id());
        if self.clients.len() <= slot {
            self.clients.resize(slot + 1, (0, Client::NONE));
        }
        self.clients[slot] = (node.id(), client_of(node));
    }

    /// Drops the copies that `chip` has of `tile`. `how` says what the chip did, after its name.
    pub(super) fn lose(
        &mut self,
        shared: &Shared,
        copies: &mut Copies,
        (chip, tile): (usize, Tile),
        how: &str,
    ) {
        copies.drop_copies(chip, tile, |tile, writer| {
            let (name, place) = (shared.surroundings.name(writer.label), shared.place(chip));
            let error = error!(
                WorkerDied,
                "the {} bytes that {name} wrote at {:#x} are lost: {place} had the only copy, and {how}",
                tile.area(),
                tile.start
            );
            let loss = Arc::new(Loss { error, reported: AtomicU32::new(NOT_REPORTED) });
            self.records.push(Record { loss: loss.clone(), writer, tile, is_known_to_client: false });
            loss
        });
    }

    /// See [`super::Devices::loss_before`].
    pub(super) fn before(&self, copies: &mut Copies, node: &Node) -> Option<Error> {
        let (client, root, epoch) = (client_of(node), root_of(node), epoch_of(node));
        let is_related = |it: &&Record| {
            it.writer.root == root || client != Client::NONE && it.writer.client == client
        };
        self.records.iter().filter(is_related).find_map(|Record { loss, tile, .. }| {
            let error = loss.check(epoch).err()?;
            copies.marked(*tile, loss).iter().any(|it| it.1 != Residence::Resident).then_some(error)
        })
    }

    /// The first of the losses that concern `asker`, which all count as reported then.
    pub(super) fn report(&mut self, copies: &mut Copies, asker: Asker) -> Option<Error> {
        let client = match asker {
            Asker::Task(id, waiter) => {
                let known = self.clients.get(Table::index_of(id)).filter(|(last, _)| *last == id);
                known.map_or(waiter, |&(_, client)| client)
            }
            Asker::Callback(_, client) | Asker::Job(client) | Asker::Drain(client, _) => client,
            Asker::Inside(..) | Asker::Bytes(_) => Client::NONE,
        };
        let (mut first, mut count, epoch) = (None, 0, self.epoch + 1);
        let mut excess = self.records.len().saturating_sub(MOST_REPORTED);
        self.records.retain_mut(|record| {
            let Record { loss, writer, tile, is_known_to_client } = record;
            let reported = loss.reported.load(Relaxed);
            let is_client = client != Client::NONE && writer.client == client;
            let is_due = match asker {
                Asker::Task(id, _) | Asker::Callback(id, _) | Asker::Inside(id, _)
                    if writer.is_within(id) =>
                {
                    true
                }
                Asker::Callback(..) => is_client && !*is_known_to_client && !writer.calls_back,
                Asker::Inside(_, waiter) => writer.is_within(waiter) && reported == NOT_REPORTED,
                Asker::Task(..) => is_client && !*is_known_to_client,
                Asker::Job(_) => is_client,
                Asker::Drain(..) if is_client => !*is_known_to_client,
                Asker::Drain(..) => !writer.client.is_job() && reported == NOT_REPORTED,
                Asker::Bytes(bytes) => reported == NOT_REPORTED && bytes.overlaps(tile),
            };
            if is_due {
                let marked = copies.marked(*tile, loss);
                if marked.iter().any(|&(_, residence)| residence != Residence::Resident) {
                    first.get_or_insert_with(|| loss.error.clone());
                    count += 1;
                    loss.reported.fetch_min(epoch, Relaxed);
                    *is_known_to_client |= is_client || matches!(asker, Asker::Bytes(_));
                    // A job is as new after its wait, and need not be told what its owner knows.
                    writer.client = if let Asker::Job(_) | Asker::Bytes(_) = asker {
                        Client::NONE
                    } else {
                        writer.client
                    };
                }
                return !marked.is_empty();
            }
            // Every task that was submitted before the report has ended by the end of such a drain.
            let is_over = matches!(asker, Asker::Drain(_, began) if reported <= began);
            if is_over && *is_known_to_client && !writer.client.is_job() {
                copies.clear_loss(*tile, loss);
                return false;
            }
            let is_dropped = reported != NOT_REPORTED && excess != 0;
            excess -= usize::from(is_dropped);
            !is_dropped
        });
        self.epoch = if first.is_some() { epoch } else { self.epoch };
        first.map(|first: Error| match count {
            1 => first,
            _ => Error::new(first.kind(), format!("{first}; so are {} more outputs", count - 1)),
        })
    }
}
