//! Records the nodes of a plan again, on other buffers, and so finds their edges anew.

use super::block::Visibility;
use super::plan::{Bindings, Plan};
use super::recording::Recording;
use crate::Result;
use crate::call::Arg;
use crate::graph::loops::Loop;
use crate::graph::{
    Kind, Options, Spec, TaskId, check_device_aliases, check_reduced_apart, check_retries,
};

/// Checks a task again, with its new arguments, and gives what it is from now on.
pub(super) type Recheck<'a> = &'a dyn Fn((Spec, Options), &[Arg]) -> Result<(Spec, Options)>;

/// The checks of a task that depend on where its arguments lie.
pub(super) fn recheck_overlaps(task: (Spec, Options), args: &[Arg]) -> Result<(Spec, Options)> {
    check_retries(&task.1, args)?;
    check_device_aliases(&task.1, args)?;
    check_reduced_apart(args)?;
    if task.1.is_loop {
        Loop::of(args).check()?;
    }
    Ok(task)
}

struct Splice<'a> {
    recheck: Recheck<'a>,
    plan: &'a Plan,
    bindings: &'a Bindings,
    /// The address of each argument of the plan, and last that of its scratch.
    addresses: Vec<usize>,
    /// What is added to each id of the plan.
    first_id: u32,
}

impl Recording {
    /// Adds a launch of `plan` as one node, which has a copy of its tasks. Their ids are their own
    /// plus that of the node.
    pub(crate) fn add_launch(
        &mut self,
        plan: &Plan,
        bindings: &Bindings,
        options: Options,
        after: &[TaskId],
    ) -> Result<TaskId> {
        for (index, mut arg) in plan.bound_arguments(bindings).enumerate() {
            self.translate(&mut arg).map_err(|why| why.within(format_args!("argument {index}")))?;
        }
        self.begin_subgraph(None, options, &[], after)?;
        self.splice(plan, bindings, &recheck_overlaps)
            .inspect_err(|why| self.fault = Some(why.clone()))?;
        self.end_subgraph()
    }

    /// Adds the nodes of `plan` to the current block. After an error some of them have been added.
    pub(super) fn splice(
        &mut self,
        plan: &Plan,
        bindings: &Bindings,
        recheck: Recheck<'_>,
    ) -> Result<()> {
        let mut addresses = bindings.addresses.to_vec();
        addresses.push(self.add_temporary(0, plan.scratch_bytes())?);
        Splice { recheck, plan, bindings, addresses, first_id: self.id_count() }.copy_block(self, 0)
    }
}

impl Plan {
    /// The same graph for another worker, which has `visibility`. `check` is given each task with its
    /// arguments, and says what it is there.
    pub(crate) fn retarget(
        &self,
        visibility: Visibility,
        check: impl Fn((Spec, Options), &[Arg]) -> Result<(Spec, Options)>,
    ) -> Result<Self> {
        let unnamed: Vec<_> = self.arguments().iter().map(|declared| declared.at(0)).collect();
        let mut recording = Recording::new(&unnamed, visibility)?;
        let addresses = (0..unnamed.len()).map(|index| recording.argument(index)).collect();
        recording.splice(self, &Bindings { addresses, ..Bindings::default() }, &check)?;
        let mut plan = recording.finish()?;
        plan.outline.arguments = self.arguments().to_vec();
        Ok(plan)
    }
}

impl Splice<'_> {
    fn copy_block(&self, to: &mut Recording, block: usize) -> Result<()> {
        // Joins and events have no id, and are made again.
        for node in self.plan.block(block).nodes.iter().filter(|node| node.id != 0) {
            let args: Vec<Arg> = self.plan.relocated(&node.args, &self.addresses).collect();
            let after: Vec<_> =
                node.after.iter().map(|id| TaskId((self.first_id + id).into())).collect();
            if node.spec.kind != Kind::Launch {
                let task = (self.recheck)(node.with_priority(self.bindings.priority), &args)?;
                let mut params = node.params.clone();
                self.bindings.patches.iter().for_each(|patch| patch.apply_to(node.id, &mut params));
                to.add_task(task, &args, &params, &after)?;
                continue;
            }
            let subgraph = self.plan.subgraph(node.spec);
            to.begin_subgraph(subgraph.conditional, node.options, &args, &after)?;
            for (index, &body) in subgraph.bodies.iter().enumerate() {
                if index != 0 {
                    to.next_body()?;
                }
                self.copy_block(to, body)?;
            }
            to.end_subgraph()?;
        }
        Ok(())
    }
}
