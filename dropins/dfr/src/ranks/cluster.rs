//! The worker of level 4 that every rank makes, behind a safe type.

use std::ffi::CString;
use std::ptr;

use sys::DistStatus::{DIST_SERVED, DIST_TASK_FAILED};
use sys::*;

use crate::engine::check;
use crate::runtime::STACK_BYTES;
use crate::settings::Settings;

/// What the root tells each rank. Calls are counted from 1.
#[derive(Clone, Copy)]
#[repr(C, u64)]
pub(super) enum Command {
    /// It is answered once the rank's host program has come to this call.
    Enter(u64),
    /// The task's argument is the call's context.
    SetContext,
    /// The calls up to this one are over.
    Leave(u64),
}

/// The functions that the worker calls. Every rank gives the same.
pub(super) struct Callbacks {
    /// Runs a remote task, and packs and unpacks its outputs.
    pub(super) run: TaskFn,
    pub(super) courier: DistCourier,
    /// Executes a [`Command`].
    pub(super) execute: TaskFn,
}

/// Every failure is fatal, but for that of a task.
pub(super) struct Cluster {
    handle: Handle,
    pub(super) settings: Settings,
    /// The callables of a remote task and of a [`Command`].
    pub(super) work: i32,
    execute: i32,
    run: TaskFn,
}

// SAFETY: every call of the C API is safe from any thread.
unsafe impl Send for Cluster {}
// SAFETY: as above.
unsafe impl Sync for Cluster {}

impl Cluster {
    /// Joins the other ranks. On any but the root it serves until that leaves, and gives `None`.
    pub(super) fn join(settings: Settings, callbacks: Callbacks) -> Option<Self> {
        use DistConfigFlags::{DIST_CONFIG_MPI, DIST_CONFIG_NO_HELPING};
        let config = DistWorkerConfig {
            level: 4,
            num_threads: settings.threads(),
            thread_stack_bytes: STACK_BYTES,
            arena_bytes: 1,
            flags: DIST_CONFIG_NO_HELPING as u32 | DIST_CONFIG_MPI as u32,
            window: limits::MAX_WINDOW,
            ..Default::default()
        };
        let (mut handle, doing) = (ptr::null_mut(), "join the other ranks");
        // SAFETY: the configuration points to nothing.
        check(unsafe { dist_worker_create(&config, &mut handle) }, doing);
        let mut this = Self { handle, settings, work: 0, execute: 0, run: callbacks.run };
        this.work = this.name("work function");
        this.execute = this.register("circuit call", callbacks.execute);
        let courier = DistCourier { callable_id: this.work, ..callbacks.courier };
        // SAFETY: the handle is live, and the hooks are made for the tasks of `work`.
        let status = unsafe {
            check(dist_worker_set_courier(handle, &courier), doing);
            dist_worker_init(handle)
        };
        (status != DIST_SERVED).then(|| check(status, doing)).map(|()| this)
    }

    fn register(&self, name: &str, function: TaskFn) -> i32 {
        let (name, mut id) = (CString::new(name).unwrap_or_default(), 0);
        // SAFETY: the handle is live, and the function takes no `user`.
        let status = unsafe {
            dist_worker_register(self.handle, name.as_ptr(), function, ptr::null(), &mut id)
        };
        check(status, "register a work function");
        id
    }

    /// Registers `work` under another name, which traces show.
    pub(super) fn name(&self, name: &str) -> i32 {
        self.register(name, self.run)
    }

    /// # Safety
    /// The parameters are what the callable expects, and the arguments stay valid until its end.
    pub(super) unsafe fn submit(&self, task: DistTask) {
        let task = DistTask { worker_type: DistWorkerType::DIST_WORKER_THREAD as i32, ..task };
        // SAFETY: the handle is live; the rest is by the contract.
        check(unsafe { dist_worker_submit(self.handle, &task, &mut 0) }, "send a task to a rank");
    }

    /// Has every other rank execute `command`, and waits for that and for all earlier tasks. An error
    /// says why a rank could not.
    pub(super) fn broadcast(&self, command: Command, data: &[u8]) -> Result<(), String> {
        let mut hosts = 0;
        // SAFETY: the handle is live.
        check(unsafe { dist_worker_num_hosts(self.handle, &mut hosts) }, "reach the other ranks");
        let mut arg = Arg::input(data);
        for host in 1..hosts {
            let task = DistTask {
                callable_id: self.execute,
                args: (&raw mut arg).cast(),
                num_args: 1,
                params: ptr::from_ref(&command).cast(),
                params_bytes: size_of::<Command>(),
                flags: DistTaskFlags::DIST_TASK_ON_HOST as u32,
                host,
                ..Default::default()
            };
            // SAFETY: `execute` takes a command and one input, and the drain comes before they go.
            unsafe { self.submit(task) };
        }
        // SAFETY: the handle is live.
        match unsafe { dist_worker_drain_for(self.handle, 0) } {
            DIST_TASK_FAILED => Err(last_error()),
            status => {
                check(status, "reach the other ranks");
                Ok(())
            }
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        unsafe { dist_worker_destroy(self.handle) }
    }
}
