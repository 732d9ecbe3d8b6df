//! A child process, from the fork to its exit. It never logs, because the log sink belongs to the
//! host.

use std::cell::{OnceCell, RefCell};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU32;

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};

use super::plan::{Callables, ServerConfig};
use super::plugins::Plugins;
use super::wire::{Incarnation, Kind, Message};
use super::write_check::WriteCheck;
use super::{control, fork_server, isolation, lifeline, stdio};
use crate::builtin::Builtin;
use crate::call::{Arg, Function, Place, Work, WorkerType};
use crate::chip::{ActivityWriter, Chip};
use crate::collective::ChildSlot;
use crate::error::{Result, error};
use crate::exec::mailbox::Consumer;
use crate::memory::device::{Link, Server};
use crate::os;
use crate::token::{Token, TokenSlot};

/// The child's main function. It begins with signals blocked, in a fork of the process
/// `server_pid`, and returns the exit status.
pub(super) fn run(
    config: &ServerConfig,
    incarnation: Incarnation,
    server_pid: i32,
    socket: OwnedFd,
) -> i32 {
    let mut consumer = match register(config, incarnation, server_pid, socket.as_fd()) {
        Ok(consumer) => consumer,
        Err(why) => {
            let message = Message::new(Kind::StartFailed, incarnation).with_text(why);
            let _ = message.send(socket.as_fd(), &[]);
            return 1;
        }
    };
    drop(socket);
    config.hooks.run(config.hooks.child);

    let (mut runner, check) = match prepare(config, incarnation.index as usize, &consumer) {
        Ok(prepared) => prepared,
        Err(cause) => return fail(&consumer, &cause),
    };
    stdio::flush();
    consumer.announce(Ok(()));
    let before_sleep = || {
        runner.open_device_if_wanted();
        stdio::flush();
    };
    let served = match check {
        None => consumer.serve(
            |id, work, stop| runner.on_device(work, |work| runner.call(id, work, stop)),
            before_sleep,
        ),
        Some(check) => consumer.serve(
            |id, work, stop| {
                runner.on_device(work, |work| {
                    check.around(work, || {
                        // The check covers one task at a time, so its work has to end here.
                        let outcome = runner.call(id, work, stop);
                        outcome
                            .and(work.token.and_then(TokenSlot::take).map_or(Ok(()), Token::wait))
                    })
                })
            },
            before_sleep,
        ),
    };
    if served.is_err() {
        // The host kills this process once it has saved what only the device holds.
        while runner.server.get().is_some() && consumer.is_claimed() {
            std::thread::park();
        }
        std::mem::forget(runner.server.take());
        return isolation::BROKEN;
    }
    runner.server.take();
    match runner.hook(config.stop_hook, "stop") {
        Ok(()) => 0,
        Err(cause) => fail(&consumer, &cause),
    }
}

fn fail(consumer: &Consumer<'_>, cause: &str) -> i32 {
    // Flush first: the host may kill this process as soon as it sees the failure.
    stdio::flush();
    consumer.announce(Err(cause));
    1
}

/// Takes a process group, attaches to its mailbox, and hands its lifeline to the host. From then on
/// the host knows this process, and the host's death kills it.
fn register(
    config: &ServerConfig,
    incarnation: Incarnation,
    server_pid: i32,
    socket: BorrowedFd<'_>,
) -> Result<Consumer<'static>> {
    // Until the lifeline is tied, the host's death would not kill this process, so let it die with
    // the fork server.
    let _ = prctl::set_pdeathsig(Signal::SIGKILL);
    if nix::unistd::getppid().as_raw() != server_pid {
        return Err(error!(WorkerDied, "the template process has died"));
    }
    let Place { worker_type, index, .. } = config.children[incarnation.index as usize].place;
    let kind = match worker_type {
        WorkerType::Chip => "chip",
        WorkerType::Sub => "sub",
        _ => "worker",
    };
    isolation::enter_own_group(&format!("dw-{kind}-{index}"))?;
    // SAFETY: a child unmaps nothing, and the host's references are in frames that never resume.
    let (mailbox, doorbell, peers) = unsafe {
        control::attach_child(&config.control, incarnation.index as usize, config.children.len())
    }?;
    lifeline::tie(socket, incarnation)?;
    let _ = prctl::set_pdeathsig(None);
    for signal in fork_server::WAKE_SIGNALS {
        isolation::set_handler(signal as i32, libc::SIG_DFL);
    }
    let _ = SigSet::empty().thread_set_mask();
    Ok(Consumer::new(mailbox, doorbell, peers, config.spin_budget))
}

/// Sets the CPU affinity, opens the chip, loads the callables and runs the start hook. An error is
/// the text to report.
fn prepare<'a>(
    config: &'a ServerConfig,
    index: usize,
    consumer: &Consumer<'static>,
) -> Result<(Runner<'a>, Option<WriteCheck>), String> {
    let (spec, activity) = (&config.children[index], ActivityWriter(Some(consumer.activity())));
    let set_up = || -> Result<_> {
        os::pin_to_cpus(&spec.cpus)?;
        let regions = [config.arena.clone(), config.staging.clone()];
        let rank_slot = ChildSlot {
            // SAFETY: a child unmaps nothing.
            slots: unsafe { control::rank_slots_at(config.control.start, config.children.len()) },
            index,
            // The check would blame a member for writing to the buffers of another.
            shared: if config.check_writes { [0..0, 0..0] } else { regions.clone() },
        };
        let check = config.check_writes.then(|| WriteCheck::new(regions)).transpose()?;
        let recipe = config.chip.as_ref().filter(|_| spec.place.worker_type == WorkerType::Chip);
        let chip = recipe.map(|recipe| Chip::open(recipe, spec.place.device_id, activity));
        // SAFETY: a child unmaps nothing, and each chip has a link.
        let link = (spec.place.worker_type == WorkerType::Chip).then(|| unsafe {
            control::link_at(config.control.start, index, config.children.len())
        });
        Ok((Runner::new(config, spec.place, rank_slot, chip.transpose()?, link)?, check))
    };
    let (runner, check) = set_up().map_err(|why| why.to_string())?;
    runner.hook(config.start_hook, "start")?;
    Ok((runner, check))
}

/// Calls the host's functions.
struct Runner<'a> {
    /// The callables by id: `inherited` in fork mode, `loaded` in spawn mode. The other is empty.
    inherited: &'a [Function],
    loaded: Vec<Option<Function>>,
    plugins: RefCell<Plugins>,
    place: Place,
    rank_slot: ChildSlot,
    generation: u32,
    /// That of a chip, and its end of it once the host has had the device's memory opened.
    link: Option<&'static Link>,
    server: OnceCell<Server>,
    /// Its device is released when the runner is dropped.
    chip: Option<RefCell<Chip>>,
}

impl<'a> Runner<'a> {
    fn new(
        config: &'a ServerConfig,
        place: Place,
        rank_slot: ChildSlot,
        chip: Option<Chip>,
        link: Option<&'static Link>,
    ) -> Result<Self> {
        let (inherited, symbols) = match &config.callables {
            Callables::Inherited(functions) => (&functions[..], &[][..]),
            Callables::Named(symbols) => (&[][..], &symbols[..]),
        };
        let loaded = symbols.iter().map(|it| it.as_ref().map(|it| it.load()).transpose());
        let loaded = loaded.collect::<Result<_>>()?;
        // SAFETY: a child unmaps nothing.
        let table = unsafe { control::plugins_at(config.control.start, config.children.len()) };
        let plugins = RefCell::new(Plugins::new(table)?);
        let chip = chip.map(RefCell::new);
        let (generation, server) = (os::fork_generation(), OnceCell::new());
        Ok(Self { inherited, loaded, plugins, place, rank_slot, generation, link, server, chip })
    }

    #[inline]
    fn open_device_if_wanted(&self) {
        if let Some(link) = self.link.filter(|link| Server::is_wanted(link)) {
            let open = |id, work: Work<'_>| self.call(id, work, &AtomicU32::new(0));
            let _ = Server::start(link, open).map(|server| self.server.set(server));
        }
    }

    /// Runs `task` with the addresses that its arguments have on this chip's device.
    #[inline]
    fn on_device(
        &self,
        work: Work<'_>,
        task: impl FnOnce(Work<'_>) -> Result<(), String>,
    ) -> Result<(), String> {
        self.open_device_if_wanted();
        if self.link.is_none() || !work.args.iter().any(Arg::is_on_device) {
            return task(work);
        }
        self.server.get().ok_or("its device is not open")?.memory.with_addresses(work, task)
    }

    #[inline]
    fn call(&self, id: u32, work: Work<'_>, stop: &AtomicU32) -> Result<(), String> {
        let function = self.inherited.get(id as usize);
        let known = function.or_else(|| self.loaded.get(id as usize)?.as_ref()).copied();
        let Some(function) = &known.map_or_else(|| self.load_plugin(id), |it| Ok(Some(it)))? else {
            return self.call_builtin(id, work, stop);
        };
        let outcome = match work.group_size {
            0 | 1 => function.call(work, self.place, stop),
            _ => self.rank_slot.call(function, work, self.place, stop),
        };
        if os::fork_generation() != self.generation {
            // The task's function called `fork`, and this is the new process. It must not answer in
            // the original's ring.
            isolation::exit_unflushed(outcome.is_err().into());
        }
        outcome
    }

    #[inline(never)]
    fn load_plugin(&self, id: u32) -> Result<Option<Function>, String> {
        self.plugins.borrow_mut().load(id).map_err(|why| why.to_string())
    }

    #[inline(never)]
    fn call_builtin(&self, id: u32, work: Work<'_>, stop: &AtomicU32) -> Result<(), String> {
        let Some(chip) = self.chip.as_ref().filter(|_| id == Builtin::Job.id()) else {
            return Err(format!("this process does not have callable {id}"));
        };
        let run =
            |call: &crate::Call| chip.borrow_mut().run(call, None).map_err(|why| why.to_string());
        Function::of(&run).call(work, self.place, stop)
    }

    fn hook(&self, id: Option<u32>, name: &str) -> Result<(), String> {
        let outcome = id.map_or(Ok(()), |id| self.call(id, Work::NONE, &AtomicU32::new(0)));
        outcome.map_err(|cause| format!("its {name} hook failed: {cause}"))
    }
}
