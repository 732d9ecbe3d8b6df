//! Submitting a launch.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Executable, Graph, Launch};
use crate::Result;
use crate::call::{Access, Arg};
use crate::engine::context::Context;
use crate::engine::submitter::{Footprint, Submitter};
use crate::engine::task::{Args, CheckedTask, Task};
use crate::error::{ensure, error};
use crate::graph::{Kind, Spec, TaskId};
use crate::memory::{address_of_turn, is_placeholder};
use crate::replay::{Aliasing, Bindings, ParamUpdate, Plan};

/// The most variants that a graph keeps. Another one takes the place of the least recently used.
const MOST_VARIANTS: usize = 8;

/// Why a launch cannot use the graph's own plan.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Variant {
    /// Its buffers overlap.
    Aliased(Aliasing),
    /// It is made by a task on one of the worker's hosts, and so belongs to the engine with this serial.
    OnHost(u64),
}

impl Graph {
    /// Submits the captured tasks again, as one node. Of `options`, `args`, `after`, `priority`,
    /// `on_complete`, `notify`, `job` and `timeout` apply, and the others are refused.
    ///
    /// # Safety
    /// As for [`Submitter::submit`], for each of the tasks.
    pub unsafe fn launch(&self, options: Task<'_>, updates: &[ParamUpdate<'_>]) -> Result<TaskId> {
        let engine = self.engine.upgrade();
        let engine = engine
            .ok_or_else(|| error!(InvalidArgument, "the graph's worker has been destroyed"))?;
        let acting = if engine.executors.hosts.is_some() { engine.acting() } else { &engine };
        let submitter = &acting.submitter;
        if std::ptr::eq(acting, &*engine) {
            return self.submit(submitter, options, updates);
        }
        ensure!(
            self.buffers.own.is_empty(),
            "a task on a host cannot launch a graph that owns buffers; capture that with \
             `dist_worker_capture_begin_with`"
        );
        let on_host = self.variant(submitter, Variant::OnHost(acting.life.serial), |plan| {
            plan.retarget(submitter.captures.visibility(), |(spec, options), args| {
                let callable = engine.registry.known_as(spec.callable);
                submitter.check_on_host((Spec { callable, ..spec }, options), args)
            })
        })?;
        on_host.submit(submitter, options, updates)
    }

    /// Finds the variant for `key`, or makes it of what `derive` makes of the graph's plan.
    fn variant(
        &self,
        submitter: &Submitter,
        key: Variant,
        derive: impl FnOnce(&Plan) -> Result<Plan>,
    ) -> Result<Arc<Self>> {
        let mut variants = self.variants.lock();
        if let Some(at) = variants.iter().position(|(other, _)| *other == key) {
            variants[at..].rotate_left(1);
            return Ok(variants[variants.len() - 1].1.clone());
        }
        drop(variants);
        let executable = self.executable();
        let mut variant = submitter.captures.empty_graph(self.buffers.clone());
        variant.executable = Some(
            submitter.captures.instantiate(derive(&executable.plan)?, executable.is_reentrant())?,
        );
        let (variant, mut variants) = (Arc::new(variant), self.variants.lock());
        variants.push((key, variant.clone()));
        let oldest = (variants.len() > MOST_VARIANTS).then(|| variants.remove(0));
        drop((variants, oldest));
        Ok(variant)
    }

    fn submit(
        &self,
        submitter: &Submitter,
        task: Task<'_>,
        updates: &[ParamUpdate<'_>],
    ) -> Result<TaskId> {
        submitter.life.check_running()?;
        let (context, plan) = (submitter.life.context(), &self.executable().plan);
        let is_captured = submitter.captures.is_on(context);
        let args = if task.args.is_empty() { Args::Shared(plan.arguments()) } else { task.args };
        let mut task = Task { args, ..task };
        submitter.bind_launch(&mut task)?;
        let checked = submitter.check_node(Kind::Launch, &task)?;
        let mut bindings = plan.bind(&task.args, updates, task.priority)?;
        plan.check_staging(&bindings, |args| submitter.executors.staging.check(args))?;
        task.args = Args::Shared(&[]);
        if is_captured {
            return submitter.captures.add_launch(self, &bindings, (&task, checked.options));
        }
        if let Some(index) = bindings.addresses.iter().position(|&it| is_placeholder(it)) {
            return Err(error!(InvalidArgument, "argument {index} is a temporary of a capture"));
        }
        let Some((aliasing, addresses)) = Aliasing::of(plan, &bindings) else {
            return self.add_node(submitter, bindings, checked, &mut task);
        };
        let key = Variant::Aliased(aliasing.clone());
        let variant = self.variant(submitter, key, |plan| aliasing.variant(plan))?;
        bindings.addresses = addresses.into();
        variant.add_node(submitter, bindings, checked, &mut task)
    }

    fn add_node(
        &self,
        submitter: &Submitter,
        bindings: Bindings,
        checked: CheckedTask,
        task: &mut Task<'_>,
    ) -> Result<TaskId> {
        let context = submitter.life.context();
        let (executable, is_nested) = (self.executable(), context.task().is_some());
        let (bound, fixed) = executable.plan.footprint(&bindings);
        let (unkept, mut all) = (bound.len(), SmallVec::<[Arg; 32]>::new());
        all.extend(bound);
        if !executable.is_reentrant() && !is_nested {
            // Launches that all write one byte run in turn, and none is cancelled by an earlier one.
            let turn = std::ptr::without_provenance_mut(address_of_turn(executable.serial));
            all.push(Arg::new(turn, 1, Access::Out));
        }
        if !all.is_empty() {
            all.extend_from_slice(fixed);
        }
        let footprint = Footprint { args: if all.is_empty() { fixed } else { &all }, unkept };
        let is_recursive = check_enclosing_launches(context, executable)?;
        let result = task.results.first().cloned();
        task.is_for_threads = executable.plan.is_plain;
        submitter.add_node(context, checked, task, Some(footprint), |vacant| {
            result.iter().for_each(|result| result.set_task(TaskId(vacant.id())));
            vacant.notes().attachment = Some(Box::new(Launch {
                graph: executable.clone(),
                bindings,
                is_recursive,
                result,
                buffers: is_nested.then(|| self.buffers.clone()),
                instance: None,
            }));
        })
    }
}

/// Whether a launch of `graph` from `context` is nested in another of the same graph.
///
/// A graph that is not re-entrant is a lock, which each launch holds. Those are taken only from the
/// later graph to the earlier, so that no two launches wait for each other.
fn check_enclosing_launches(context: Context<'_>, graph: &Arc<Executable>) -> Result<bool> {
    let mut is_recursive = false;
    let around = context.task().into_iter().flat_map(|running| running.hold.lineage());
    for node in around.filter(|node| node.kind() == Kind::Launch) {
        let mut locked = node.lock();
        let Some(Launch { graph: outer, .. }) = Launch::of(&mut locked) else { continue };
        ensure!(
            graph.is_reentrant() || outer.is_reentrant() || graph.serial < outer.serial,
            "the launches of this graph run in turn, so a task of such a graph can launch it only \
             if it was captured earlier; capture it with `dist_worker_capture_begin_with`"
        );
        is_recursive |= Arc::ptr_eq(graph, outer);
    }
    Ok(is_recursive)
}
