//! Runs of the whole graph in chosen orders, each compared with one reference run.

use std::time::Duration;

use serde_bytes::ByteBuf;

use super::bisect;
use super::fork::{bounded, in_fork, timed};
use super::subject::Subject;
use crate::Result;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    Same,
    Differs {
        tensor: usize,
    },
    /// A kernel has crashed, or has not ended.
    Died,
}

/// After `prefix`, `first` and then `second` lead to the reference's result, and the opposite order
/// to `outcome`.
pub(super) struct Race {
    pub(super) prefix: Vec<usize>,
    pub(super) first: usize,
    pub(super) second: usize,
    pub(super) outcome: Outcome,
}

pub(super) struct Judge<'a> {
    subject: &'a Subject,
    /// That of the reference run.
    pub(super) order: &'a [usize],
    /// The reference run's bytes, by output.
    pub(super) expected: Vec<ByteBuf>,
    cpu_time: Duration,
}

impl<'a> Judge<'a> {
    /// Makes the reference run. `None` if the kernels crash in both of the graph's orders.
    pub(super) fn new(subject: &'a Subject) -> Result<Option<Self>> {
        for order in [&subject.dag.by_id, &subject.dag.depth_first] {
            let reference = in_fork(|| {
                let ((), cpu_time) = timed(|| subject.run(order));
                subject.recorded.copy_back()?;
                Ok((
                    cpu_time,
                    subject.outputs.iter().map(|it| it.bytes().to_vec().into()).collect(),
                ))
            });
            if let Some((cpu_time, expected)) = reference? {
                return Ok(Some(Self { subject, order, expected, cpu_time }));
            }
        }
        Ok(None)
    }

    /// In a fork: runs the tasks in `order`.
    pub(super) fn run(&self, order: &[usize]) {
        bounded(self.cpu_time, || self.subject.run(order));
    }

    /// In a fork, after the last task: the index of a tensor that is unlike the reference's.
    pub(super) fn first_difference(&self) -> Result<Option<usize>> {
        self.subject.recorded.copy_back()?;
        let mut outputs = self.subject.outputs.iter().zip(&self.expected);
        Ok(outputs.find(|(it, bytes)| !self.subject.matches(it, bytes)).map(|(it, _)| it.index))
    }

    fn outcome(&self, order: &[usize]) -> Result<Outcome> {
        let tensor = in_fork(|| {
            self.run(order);
            self.first_difference()
        })?;
        Ok(match tensor {
            Some(None) => Outcome::Same,
            Some(Some(tensor)) => Outcome::Differs { tensor },
            None => Outcome::Died,
        })
    }

    fn is_wrong(&self, order: &[usize]) -> Result<bool> {
        Ok(self.outcome(order)? != Outcome::Same)
    }

    /// Looks for an order with another result, among those that put each of two unordered tasks
    /// just before the other, just after it, as early as it can be and as late. The last two matter
    /// where the pair commutes, but one of them is also unordered with what the other follows.
    pub(super) fn find_wrong_order(&self, one: usize, other: usize) -> Result<Option<Vec<usize>>> {
        let dag = &self.subject.dag;
        let (mut ancestors, mut descendants) = (dag.ancestors(), dag.descendants());
        for (task, other) in [(one, other), (other, one)] {
            ancestors.move_to(task);
            descendants.move_to(task);
            let rest = self.order.iter().filter(|&&it| it != task);
            let (earlier, rest): (Vec<_>, Vec<_>) = rest.partition(|&&it| ancestors.contains(it));
            let (later, unordered): (Vec<_>, Vec<_>) =
                rest.into_iter().partition(|&it| descendants.contains(it));
            let at = unordered.iter().take_while(|&&it| it != other).count();
            let mut places = vec![0, at, (at + 1).min(unordered.len()), unordered.len()];
            places.dedup();
            for place in places {
                let (before, after) = unordered.split_at(place);
                let order = [&earlier[..], before, &[task], after, &later].concat();
                if self.is_wrong(&order)? {
                    return Ok(Some(order));
                }
            }
        }
        Ok(None)
    }

    /// Finds one swap of neighbours that changes the result, on the way from the reference's order
    /// to `wrong`. Both orders are valid, so tasks that change places on that way have no path
    /// between them. `None` if the results cannot be repeated.
    pub(super) fn narrow(&self, wrong: &[usize]) -> Result<Option<Race>> {
        let mut places = vec![0; wrong.len()];
        wrong.iter().enumerate().for_each(|(place, &task)| places[task] = place);
        // The first tasks of `wrong`, and then the others in the reference's order.
        let blend = |count: usize| -> Vec<usize> {
            let others = self.order.iter().filter(|&&task| places[task] >= count);
            wrong[..count].iter().chain(others).copied().collect()
        };
        let count = bisect(0..wrong.len(), |count| self.is_wrong(&blend(count)))?;
        // So the result changes as `second` moves from `from` up to `count`.
        let (right, second) = (blend(count), wrong[count]);
        let from = right.iter().take_while(|&&task| task != second).count();
        let moved = |steps: usize| {
            let mut order = right.clone();
            order[from - steps..=from].rotate_right(1);
            order
        };
        if from == count {
            return Ok(None);
        }
        let steps = bisect(0..from - count, |steps| self.is_wrong(&moved(steps)))?;
        let (right, swapped, place) = (moved(steps), moved(steps + 1), from - steps - 1);
        // Kernels that use the time or random numbers must not be taken for a race.
        let mut outcome = Outcome::Same;
        for _ in 0..3 {
            outcome = self.outcome(&swapped)?;
            if outcome == Outcome::Same || self.is_wrong(&right)? {
                return Ok(None);
            }
        }
        Ok(Some(Race { prefix: right[..place].to_vec(), first: right[place], second, outcome }))
    }
}
