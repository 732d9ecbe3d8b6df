//! Tests with trees of real processes.

use std::ffi::c_void;
use std::io::{BufRead, BufReader};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, ptr, thread};

use nix::sys::resource::{Resource, setrlimit};

use super::*;
use crate::call::{Access, Arg, Call, Function, Place, Work, WorkerType};
use crate::clock::{self, MS};
use crate::exec::mailbox::{Answer, Producer, Readiness, Request};
use crate::os::Region;
use crate::os::status::{self, State};
use crate::spin::SpinBudget;

const LIMIT: Duration = Duration::from_secs(30);

/// Lets the test program stand in for `distworker-child`, which is not built for unit tests.
#[used]
#[unsafe(link_section = ".init_array")]
static AS_CHILD: extern "C" fn() = {
    extern "C" fn run_if_asked() {
        if env::args().nth(1).is_some_and(|word| word == spawn::FLAG) {
            child_main(|_| unreachable!("no child of these tests runs a PTO callable"));
        }
    }
    run_if_asked
};

/// What the one inherited callable does, by its first parameter.
const FILL: usize = 0;
const EXIT: usize = 1;
const SPIN: usize = 2;
const FORK: usize = 3;
const ORPHAN: usize = 4;

unsafe extern "C" fn act(call: *const Call) -> i32 {
    // SAFETY: the tests pass three words, and addresses that are meant to be written or to fault.
    unsafe {
        let Some(&[what, address, len]) = (&*call).params.cast::<[usize; 3]>().as_ref() else {
            return 5;
        };
        let address = ptr::with_exposed_provenance_mut::<u8>(address);
        match what {
            FILL => (0..len).for_each(|at| address.add(at).write_volatile(0xAB)),
            EXIT => libc::exit(len as i32),
            FORK => drop(libc::waitpid(libc::fork(), ptr::null_mut(), 0)),
            ORPHAN => match libc::fork() {
                0 => drop(libc::sleep(60)),
                pid => address.cast::<i32>().write(pid),
            },
            _ => drop(libc::sleep(60)),
        }
    }
    0
}

fn eventually<T>(mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = clock::now() + clock::nanos(LIMIT);
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(clock::now() < deadline, "it did not happen in time");
        thread::sleep(Duration::from_micros(200));
    }
}

fn await_death(pid: i32) {
    eventually(|| matches!(status::state(pid), State::Gone | State::Zombie(_)).then_some(()));
}

fn parent_of(pid: i32) -> i32 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok()).unwrap()
}

fn from_libc(name: &std::ffi::CStr) -> CallableEntry {
    let symbol = Symbol::absolute(Path::new("libc.so.6"), name);
    CallableEntry { function: symbol.load().unwrap(), symbol: Some(symbol) }
}

struct Rig {
    processes: ProcessTree,
    events: mpsc::Receiver<Event>,
    rings: Vec<Producer<MailboxRef>>,
    control: Arc<ControlRegion>,
    arena: Region,
}

impl Rig {
    /// Two children. Callable 0 is `act`, 1 succeeds, and 2 returns the process id.
    fn launch(adjust: impl FnOnce(&mut Plan<'_>)) -> Self {
        let control = ControlRegion::new(2, 2).unwrap();
        let [arena, staging] = ["arena", "staging"].map(|it| Region::new(it, 1 << 26).unwrap());
        let rings = (0..2).map(|index| Producer::new(control.reset_mailbox(index))).collect();
        let place = |index| Place { worker_type: WorkerType::Sub, index, device_id: -1, host: 0 };
        let act = CallableEntry {
            function: Function { entry: act, user: ptr::null_mut() },
            symbol: None,
        };
        let mut plan = Plan {
            start: Start::Fork(ForkHooks::default()),
            children: (0..2).map(|index| ChildSpec { place: place(index), cpus: vec![] }).collect(),
            callables: vec![act, from_libc(c"sched_yield"), from_libc(c"getpid")],
            start_hook: None,
            stop_hook: None,
            control: &control,
            arena: &arena,
            staging: &staging,
            spin_budget: SpinBudget(1000),
            check_writes: false,
            chip: None,
        };
        adjust(&mut plan);
        let processes = ProcessTree::launch(plan).unwrap();
        let (sender, events) = mpsc::channel();
        processes.watch(Box::new(move |event| drop(sender.send(event)))).unwrap();
        Self { processes, events, rings, control, arena }
    }

    fn ready(adjust: impl FnOnce(&mut Plan<'_>)) -> Self {
        let rig = Self::launch(adjust);
        assert_eq!([rig.readiness(0), rig.readiness(1)], [Readiness::Ready, Readiness::Ready]);
        rig
    }

    fn readiness(&self, index: usize) -> Readiness {
        eventually(|| {
            Some(self.rings[index].readiness())
                .filter(|readiness| *readiness != Readiness::Starting)
        })
    }

    fn pid(&self, index: usize) -> i32 {
        self.processes.pid(index).unwrap()
    }

    fn post(&mut self, callable: u32, args: &[Arg], words: [usize; 3]) {
        let params = words.map(usize::to_ne_bytes);
        let work = Work { args, params: params.as_flattened(), ..Work::NONE };
        assert!(self.rings[0].post(Request {
            callable,
            work,
            timed: false,
            traced: false,
            overlap: Default::default(),
            marks: &[]
        }));
        self.rings[0].wake();
    }

    fn run(&mut self, callable: u32, args: &[Arg], words: [usize; 3]) -> Answer {
        self.post(callable, args, words);
        let is_final = |it: &Answer| !matches!(it, Answer::Waiting | Answer::Running);
        eventually(|| Some(self.rings[0].poll()).filter(is_final))
    }

    fn event(&self) -> Event {
        self.events.recv_timeout(LIMIT).unwrap()
    }

    fn expect_exit(&self, index: usize, how: &str) {
        assert_eq!(self.event(), Event::Exited { index, how: how.to_owned() });
    }

    fn restart(&mut self) {
        self.rings[0] = Producer::new(self.control.reset_mailbox(0));
        self.processes.restart(0).unwrap();
    }

    fn at(&self, offset: usize) -> usize {
        self.arena.start().expose_provenance() + offset
    }

    fn arg(&self, offset: usize, bytes: usize, access: Access) -> Arg {
        Arg::new(self.at(offset) as *mut c_void, bytes, access)
    }

    fn read<T>(&self, offset: usize) -> T {
        // SAFETY: the tests read plain data inside the arena, after the task that wrote it.
        unsafe { self.arena.start().add(offset).cast::<T>().read_unaligned() }
    }
}

const KILLED: &str = "was killed by signal 9 (SIGKILL)";

fn spawned(program: PathBuf) -> impl FnOnce(&mut Plan<'_>) {
    |plan| plan.start = Start::Spawn { program: Some(program), arguments: Vec::new() }
}

#[test]
fn children_run_tasks_and_leave_nothing_behind() {
    let mut rig = Rig::ready(|_| ());
    let pids = [rig.pid(0), rig.pid(1), parent_of(rig.pid(0))];
    assert_eq!(rig.run(0, &[], [FILL, rig.at(0), 2]), Answer::Done);
    assert_eq!(rig.read::<[u8; 3]>(0), [0xAB, 0xAB, 0]);
    assert_eq!(rig.run(0, &[], [FORK, 0, 0]), Answer::Done);
    rig.rings[0].quit();
    rig.expect_exit(0, "exited with status 0");
    rig.processes.shutdown(clock::now() + 10 * MS);
    rig.expect_exit(1, KILLED);
    assert!(rig.events.try_recv().is_err());
    assert!(pids.iter().all(|&pid| status::state(pid) == State::Gone));
}

#[test]
fn each_death_is_reported_once_and_the_child_can_be_replaced() {
    let mut rig = Rig::ready(|_| ());
    let others_mailbox = rig.control.region().addresses().start + control::offset(1);
    for (words, how) in [
        ([FILL, others_mailbox, 1], "was killed by signal 11 (SIGSEGV)"),
        ([FILL, rig.at(rig.arena.len()), 1], "was killed by signal 11 (SIGSEGV)"),
        ([EXIT, 0, 3], "exited with status 3"),
    ] {
        rig.post(0, &[], words);
        rig.expect_exit(0, how);
        rig.restart();
    }
    for _ in 0..20 {
        rig.processes.kill(0);
        rig.expect_exit(0, KILLED);
        rig.restart();
    }
    assert_eq!(rig.run(0, &[], [ORPHAN, rig.at(0), 0]), Answer::Done);
    rig.processes.kill(0);
    rig.expect_exit(0, KILLED);
    await_death(rig.read(0));
}

#[test]
fn children_outlive_the_template() {
    let mut rig = Rig::ready(|_| ());
    status::signal(parent_of(rig.pid(0)), libc::SIGKILL);
    assert_eq!(rig.event(), Event::ForkServerLost { how: KILLED.to_owned() });
    assert_eq!(rig.run(1, &[], [0; 3]), Answer::Done);
    rig.post(0, &[], [EXIT, 0, 0]);
    assert!(matches!(rig.event(), Event::Exited { index: 0, .. }));
    assert!(rig.processes.restart(0).unwrap_err().message().contains("template"));
    rig.processes.kill(1);
    rig.expect_exit(1, KILLED);
}

#[test]
fn a_stopped_template_delays_no_report_and_is_given_up() {
    let mut rig = Rig::ready(|_| ());
    status::signal(parent_of(rig.pid(0)), libc::SIGSTOP);
    status::signal(rig.pid(0), libc::SIGSTOP);
    eventually(|| rig.processes.is_stopped(0).then_some(()));
    rig.processes.kill(0);
    rig.expect_exit(0, KILLED);
    rig.restart();
    assert!(matches!(rig.event(), Event::ForkServerLost { how } if how.contains("did not answer")));
    assert!(matches!(rig.event(), Event::Exited { index: 0, how } if how.contains("be started")));
}

/// Runs the current test again in a process of its own, which `host` may abuse. Once `host` has
/// returned, kills that process and expects those that `host` named to die too.
fn in_host(case: i32, host: impl FnOnce(i32) -> [i32; 3]) {
    const CASE: &str = "DISTWORKER_TEST_HOST";
    if let Ok(case) = env::var(CASE) {
        // SAFETY: the alarm only ends a process that is stuck or was left behind.
        unsafe { libc::alarm(LIMIT.as_secs() as u32) };
        eprintln!("{}", host(case.parse().unwrap()).map(|pid| pid.to_string()).join(" "));
        loop {
            thread::park();
        }
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command.env(CASE, case.to_string()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut process = command.spawn().unwrap();
    let mut lines = BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap);
    let line = lines.next().unwrap();
    let pids: Result<Vec<i32>, _> = line.split(' ').map(str::parse).collect();
    let pids = pids.unwrap_or_else(|_| panic!("{line}{}", lines.collect::<String>()));
    process.kill().unwrap();
    process.wait().unwrap();
    pids.into_iter().for_each(await_death);
}

#[test]
fn busy_and_stopped_children_die_with_the_host_whatever_became_of_the_template() {
    for fate in [0, libc::SIGSTOP, libc::SIGKILL] {
        in_host(fate, |fate| {
            // The thread that launched them ends, which must not matter.
            let mut rig = thread::spawn(|| Rig::ready(|_| ())).join().unwrap();
            let pids = [rig.pid(0), rig.pid(1), parent_of(rig.pid(0))];
            assert_eq!(rig.run(1, &[], [0; 3]), Answer::Done);
            rig.post(0, &[], [SPIN, 0, 0]);
            status::signal(pids[2], fate);
            status::signal(pids[1], libc::SIGSTOP);
            std::mem::forget(rig);
            pids
        });
    }
}

#[test]
fn a_host_that_replaces_our_descriptors_is_told_of_the_loss() {
    in_host(0, |_| {
        let open = |fd: &i32| Path::new(&format!("/proc/self/fd/{fd}")).exists();
        let (quiet, _writer) = std::io::pipe().unwrap();
        let before: Vec<_> = (0..1024).filter(open).collect();
        isolation::set_handler(libc::SIGCHLD, libc::SIG_IGN);
        let rig = Rig::ready(|_| ());
        let pids = [rig.pid(0), rig.pid(1), parent_of(rig.pid(0))];
        let ours: Vec<_> = (0..1024).filter(|fd| open(fd) && !before.contains(fd)).collect();
        for &fd in &ours {
            // SAFETY: this is what a host may do.
            unsafe { libc::dup2(quiet.as_raw_fd(), fd) };
        }
        let events = [(); 3].map(|()| format!("{:?}", rig.event()));
        // A child may be seen to die before the last descriptor has been replaced.
        let is_early = |event: &str| event.starts_with("Exited") && event.contains("SIGKILL");
        let is_told = |event: &String| event.contains("the host closed") || is_early(event);
        assert!(events.iter().all(is_told), "{events:?}");
        assert!(events.iter().any(|event| event.starts_with("ForkServerLost")), "{events:?}");
        drop(rig);
        pids
    });
}

#[test]
fn buffered_output_is_written_once_even_while_a_stream_is_locked() {
    unsafe extern "C" {
        fn flockfile(stream: *mut libc::FILE);
    }
    in_host(0, |_| {
        let (mut reader, writer) = std::io::pipe().unwrap();
        let fd = writer.into_raw_fd();
        // SAFETY: the streams are never closed, so they can share the descriptor.
        let buffer = move |text: &std::ffi::CStr| unsafe {
            let stream = libc::fdopen(fd, c"w".as_ptr());
            libc::fputs(text.as_ptr(), stream);
            stream
        };
        let (locked, is_locked) = mpsc::channel();
        thread::spawn(move || {
            // SAFETY: the stream is open.
            unsafe { flockfile(buffer(c"the other thread's to write")) };
            locked.send(()).unwrap();
            thread::sleep(LIMIT);
        });
        is_locked.recv().unwrap();
        buffer(c"once");
        let mut rig = Rig::ready(|_| ());
        let pids = [rig.pid(0), rig.pid(1), parent_of(rig.pid(0))];
        rig.post(0, &[], [EXIT, 0, 0]);
        rig.expect_exit(0, "exited with status 0");
        let mut text = [0; 100];
        let len = std::io::Read::read(&mut reader, &mut text).unwrap();
        assert_eq!(&text[..len], b"once");
        pids
    });
}

#[test]
fn a_child_whose_lifeline_the_host_has_no_room_for_names_the_limit() {
    in_host(0, |_| {
        let mut rig = Rig::ready(|_| ());
        let pids = [rig.pid(0), rig.pid(1), parent_of(rig.pid(0))];
        rig.processes.kill(0);
        rig.expect_exit(0, KILLED);
        setrlimit(Resource::RLIMIT_NOFILE, 3, 3).unwrap();
        rig.restart();
        assert!(matches!(rig.event(), Event::Exited { how, .. } if how.contains("RLIMIT_NOFILE")));
        pids
    });
}

#[test]
fn hooks_that_fail_say_why() {
    let rig = Rig::launch(|plan| plan.start_hook = Some(0));
    assert_eq!(
        rig.readiness(0),
        Readiness::Failed("its start hook failed: it returned 5".to_owned())
    );
    let rig = Rig::ready(|plan| plan.stop_hook = Some(0));
    rig.rings[0].quit();
    rig.expect_exit(0, "exited with status 1");
    assert_eq!(
        rig.readiness(0),
        Readiness::Failed("its stop hook failed: it returned 5".to_owned())
    );
}

#[test]
fn spawned_children_find_functions_by_name() {
    let mut rig = Rig::ready(spawned(env::current_exe().unwrap()));
    assert_eq!(rig.run(2, &[], [0; 3]), Answer::Failed(format!("it returned {}", rig.pid(0))));
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", rig.pid(0))).unwrap();
    assert!(descriptors.count() <= 4, "the standard streams and the lifeline");
    rig.processes.kill(0);
    rig.expect_exit(0, KILLED);
    rig.restart();
    assert_eq!(rig.run(1, &[], [0; 3]), Answer::Done);

    let rig = Rig::launch(|plan| {
        spawned(env::current_exe().unwrap())(plan);
        plan.callables[1].symbol = Some(Symbol::absolute(Path::new("libc.so.6"), c"nonesuch"));
    });
    assert!(
        matches!(rig.readiness(0), Readiness::Failed(why) if why.contains("undefined symbol: nonesuch"))
    );
}

#[test]
fn the_wrong_program_is_named() {
    let rig = Rig::launch(spawned("/bin/true".into()));
    assert!(
        matches!(rig.event(), Event::ForkServerLost { how } if how.contains("is /bin/true the"))
    );
    assert!(matches!(rig.event(), Event::Exited { index: 0, .. }));
    assert!(matches!(rig.event(), Event::Exited { index: 1, .. }));
}

#[test]
fn only_exported_functions_have_a_symbol() {
    assert_eq!(Symbol::of(&Function { entry: act, user: ptr::null_mut() }), None);
    let function = from_libc(c"getpid").function;
    let again = Symbol::of(&function).unwrap().load().unwrap();
    assert!(ptr::fn_addr_eq(again.entry, function.entry));
}

#[test]
fn the_write_check_names_the_argument_and_keeps_stray_bytes_out() {
    let mut rig = Rig::ready(|plan| plan.check_writes = true);
    let tile = rig.arg(1 << 20, 16, Access::Out).tile(6000, 10_000);
    let args = [rig.arg(1000, 100, Access::InOut), rig.arg(2000, 200_000, Access::In), tile];
    let undeclared = format!("to arena memory that it did not declare, at {:#x}", rig.at(500_000));
    for (offset, len, cause) in [
        (2040, 1, "it wrote to argument 1, which is DIST_IN, at byte 40"),
        (102_000, 9000, "it wrote to argument 1, which is DIST_IN, at byte 100000"),
        (1100, 3, "it wrote 3 bytes past the end of argument 0"),
        (999, 1, "it wrote 1 byte before the start of argument 0"),
        ((1 << 20) + 20_016, 2, "between the rows of argument 2, 2 bytes past the end of row 2"),
        (500_000, 1, &undeclared),
    ] {
        let answer = rig.run(0, &args, [FILL, rig.at(offset), len]);
        assert!(matches!(&answer, Answer::Failed(why) if why.contains(cause)), "{answer:?}");
        assert_eq!(rig.read::<u8>(offset), 0);
    }
    let large = rig.arg(300_001, 199_000, Access::Out);
    for arg in [args[0], tile, large, rig.arg(600_000, 5, Access::Out).no_copy()] {
        let offset = arg.ptr.addr() - rig.at(0);
        assert_eq!(rig.run(0, &[arg], [FILL, arg.ptr.addr(), arg.bytes]), Answer::Done);
        assert!((offset..offset + arg.bytes).all(|at| rig.read::<u8>(at) == 0xAB));
    }
    rig.post(0, &args, [FILL, 8, 1]);
    rig.expect_exit(0, "was killed by signal 11 (SIGSEGV)");
}
