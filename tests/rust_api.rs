//! The safe API, as a dependent crate sees it. What must not compile is in its doc tests.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use distworker::{Buffer, ErrorKind, In, InOut, Out, Sub, Worker};

fn worker(children: u32) -> Worker {
    Worker::builder().num_threads(2).num_sub_workers(children).build().unwrap()
}

fn mix((from, to): (&[u32], &mut [u32]), salt: u32) {
    let sum = from.iter().fold(salt, |sum, &x| sum.wrapping_mul(31).wrapping_add(x));
    to.iter_mut().for_each(|x| *x = x.wrapping_mul(7).wrapping_add(sum));
}

#[test]
fn random_programs_give_the_serial_result() {
    let worker = worker(2);
    for seed in 0..10 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut shared, mut private) = (worker.alloc::<u32>(64).unwrap(), vec![1; 64]);
        let mut expected = [shared.to_vec(), private.clone()];
        let ended = worker.scope(|scope| {
            let data = [scope.share(&mut shared), scope.share(&mut private)];
            (0..300).try_for_each(|salt| {
                let [from, to] = [(); 2].map(|()| random.usize(..56)).map(|at| at..at + at % 9);
                let side = random.usize(..2);
                let source = expected[side][from.clone()].to_vec();
                mix((&source, &mut expected[1 - side][to.clone()]), salt);
                let args = (In(data[side].slice(from)), InOut(data[1 - side].slice(to)));
                match random.bool() {
                    true => scope.submit(args, move |views| mix(views, salt)),
                    false => scope.submit_to(Sub::any(), args, salt, mix),
                }
            })
        });
        ended.unwrap();
        assert_eq!([shared.to_vec(), private], expected, "seed {seed}");
    }
}

#[test]
fn disjoint_parts_of_any_type_are_written_at_once() {
    let (mut words, barrier) = ([String::new(), String::new()], Barrier::new(2));
    let ended = worker(0).scope(|scope| {
        let (words, barrier) = (scope.share(&mut words), &barrier);
        [words.slice(..=0), words.slice(1..)].into_iter().zip(["a", "b"]).try_for_each(
            |(to, text)| {
                scope.submit(Out(to), move |to| {
                    barrier.wait();
                    to[0] = text.into();
                })
            },
        )
    });
    ended.unwrap();
    assert_eq!(words, ["a", "b"]);
}

#[test]
fn what_would_alias_is_refused() {
    let mut x = [0_u8; 8];
    let ended = worker(0).scope(|scope| {
        let x = scope.share(&mut x);
        let refusal = scope.submit((In(x.slice(..5)), (Out(x.slice(4..)),)), |_| ()).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::InvalidArgument);
        assert!(refusal.message().contains("arguments 0 and 1 overlap"));
        for (start, end) in [(0, 9), (9, 9), (5, 4)] {
            assert!(catch_unwind(AssertUnwindSafe(|| x.slice(start..end))).is_err());
        }
        scope.submit((In(x), In(x), Out(x.slice(3..3))), |(a, b, none)| {
            assert_eq!((a.len(), b.len(), none.len()), (8, 8, 0));
        })
    });
    ended.unwrap();
}

#[test]
fn a_failure_cancels_its_dependants_and_every_closure_is_dropped() {
    let (worker, token, mut x) = (worker(0), Arc::new(()), [0; 2]);
    let ended = worker.scope(|scope| {
        let x = scope.share(&mut x);
        let set = |token: Arc<()>| {
            move |x: &mut [i32]| {
                x[0] = 1;
                drop(token);
            }
        };
        scope.submit(Out(x.slice(..1)), |_| Err("no luck"))?;
        scope.submit(InOut(x.slice(..1)), set(token.clone()))?;
        scope.submit(InOut(x.slice(1..)), set(token.clone()))?;
        let refused = token.clone();
        scope.submit((Out(x), Out(x)), move |_| drop(refused))
    });
    let failure = ended.unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::TaskFailed);
    assert!(failure.message().contains("no luck"), "{failure}");
    assert_eq!((x, Arc::strong_count(&token)), ([0, 1], 1));

    let large = [3_u64; 20_000];
    let ended = worker.scope(|scope| scope.submit((), move |()| assert_eq!(large[19_999], 4)));
    assert!(ended.unwrap_err().message().contains("left: 3"));
}

#[test]
fn a_scope_that_panics_still_waits() {
    let (worker, count) = (worker(0), AtomicUsize::new(0));
    let panic = catch_unwind(AssertUnwindSafe(|| {
        worker.scope::<()>(|scope| {
            scope.submit((), |()| {
                std::thread::sleep(Duration::from_millis(50));
                count.store(1, SeqCst);
            })?;
            std::panic::resume_unwind(Box::new(7))
        })
    }));
    assert_eq!((panic.unwrap_err().downcast_ref(), count.load(SeqCst)), (Some(&7), 1));
}

#[test]
fn a_child_may_die_or_hang() {
    fn act(_: (), seconds: u64) {
        match seconds {
            // SAFETY: it touches no memory.
            u64::MAX => unsafe { libc::_exit(3) },
            _ => std::thread::sleep(Duration::from_secs(seconds)),
        }
    }
    let worker = worker(2);
    let run = |sub, seconds| worker.scope(|scope| scope.submit_to(sub, (), seconds, act));
    let death = run(Sub::pinned(1), u64::MAX).unwrap_err();
    assert_eq!(death.kind(), ErrorKind::WorkerDied);
    assert!(death.message().contains("sub worker 1"), "{death}");
    let brief = Sub::any().timeout(Duration::from_millis(20));
    assert_eq!(run(brief, 600).unwrap_err().kind(), ErrorKind::Timeout);
    assert_eq!(run(Sub::pinned(2), 0).unwrap_err().kind(), ErrorKind::InvalidArgument);
    run(Sub::pinned(1), 0).unwrap();
}

#[test]
fn buffers_are_freed_and_may_outlive_their_worker() {
    let worker = Worker::builder().arena_bytes(1 << 20).build().unwrap();
    for _ in 0..4 {
        let mut buffer = worker.alloc::<u8>(900_000).unwrap();
        assert_eq!(std::mem::replace(&mut buffer[899_999], 1), 0);
    }
    for len in [1 << 20, usize::MAX] {
        assert_eq!(worker.alloc::<u64>(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
    assert!(worker.alloc::<u8>(0).unwrap().is_empty());
    let mut kept = worker.alloc::<u16>(2).unwrap();
    kept[0] = 5;
    drop(worker);
    assert_eq!(kept[..], [5, 0]);
}

#[test]
fn a_child_cannot_reach_a_buffer_through_a_static() {
    static KEPT: Mutex<Option<Buffer<u8>>> = Mutex::new(None);
    *KEPT.lock().unwrap() = worker(0).alloc(1).ok();
    let ended = worker(1).scope(|scope| {
        scope.submit_to(Sub::any().timeout(Duration::from_secs(20)), (), (), |(), ()| {
            KEPT.lock().unwrap().as_mut().unwrap()[0] = 1;
        })
    });
    ended.unwrap_err();
    assert_eq!(KEPT.lock().unwrap().as_ref().unwrap()[0], 0);
}

#[test]
fn scopes_of_several_threads_and_of_tasks_each_get_their_own_outcome() {
    let worker = worker(1);
    let request = |number: u32| {
        let mut x = [0];
        let ended = worker.scope(|scope| {
            let x = scope.share(&mut x);
            scope.submit_to(Sub::any(), Out(x), number, |x, number| {
                x[0] = number;
                if number % 4 == 1 { Err("boom") } else { Ok(()) }
            })?;
            scope.submit(InOut(x), |x| x[0] += 1)
        });
        assert_eq!(ended.ok().map(|()| x[0]), (number % 4 != 1).then_some(number + 1));
    };
    std::thread::scope(|threads| {
        (0..3).for_each(|_| _ = threads.spawn(|| (0..200).for_each(request)))
    });
    worker.scope(|scope| scope.submit((), |()| (0..8).for_each(request))).unwrap();
}

#[test]
fn a_cancelled_job_runs_nothing_further_and_can_be_used_again() {
    let (worker, runs) = (worker(0), AtomicUsize::new(0));
    let mut job = worker.job("request").unwrap();
    let canceller = job.canceller();
    let ended = job.scope(|scope| {
        canceller.cancel();
        scope.submit((), |()| _ = runs.fetch_add(1, SeqCst))
    });
    assert_eq!(ended.unwrap_err().message(), "job 'request' was cancelled");
    job.scope(|scope| scope.submit((), |()| _ = runs.fetch_add(1, SeqCst))).unwrap();
    assert_eq!(runs.load(SeqCst), 1);
}

#[test]
fn a_logger_or_a_drop_that_panics_does_not_end_a_scope_early() {
    struct Bomb(u32);
    impl Drop for Bomb {
        fn drop(&mut self) {
            if self.0 != 0 {
                std::panic::panic_any(Bomb(self.0 - 1));
            }
        }
    }
    struct Logger;
    impl log::Log for Logger {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, record: &log::Record<'_>) {
            let text = record.args().to_string();
            assert!(!text.contains("for the logger") && !text.contains("callback panicked"));
        }
        fn flush(&self) {}
    }
    log::set_logger(&Logger).unwrap();
    log::set_max_level(log::LevelFilter::Debug);

    let (worker, mut data) = (worker(0), [0, 0]);
    let ended = worker.scope(|scope| {
        let (data, bomb) = (scope.share(&mut data), Bomb(2));
        scope.submit(Out(data.slice(..1)), |_| Err("for the logger"))?;
        scope.submit(In(data.slice(..1)), move |_| drop(bomb))?;
        scope.submit((), |()| -> () { std::panic::panic_any(Bomb(1)) })?;
        scope.submit(Out(data.slice(1..)), |last| {
            std::thread::sleep(Duration::from_millis(50));
            last[0] = 1;
        })
    });
    assert!(ended.unwrap_err().message().contains("for the logger"));
    assert_eq!(data[1], 1);
}

#[test]
fn a_value_of_any_size_and_alignment_reaches_a_child() {
    let (worker, mut to) = (worker(1), [0_u128; 2]);
    let ended = worker.scope(|scope| {
        let to = scope.share(&mut to);
        scope
            .submit_to(Sub::any(), Out(to.slice(..1)), [1_u8, 2, 3], |to, x| to[0] = x[2].into())?;
        scope.submit_to(Sub::any(), Out(to.slice(1..)), u128::MAX, |to, x| to[0] = x)
    });
    ended.unwrap();
    assert_eq!(to, [3, u128::MAX]);
}
