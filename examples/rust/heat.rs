//! Heat spreads along a rod. Each step of each block is a task that waits only for the three blocks
//! that it reads, so the steps overlap. A child process then adds up the heat.
//!
//!     cargo run --release --example heat

use distworker::{In, Out, Result, Sub, Worker};

const BLOCK: usize = 4096;
/// A cold cell lies at each end.
const CELLS: usize = 16 * BLOCK + 2;
const STEPS: usize = 200;

/// `old` has one more cell than `new` on each side.
fn diffuse(old: &[f64], new: &mut [f64]) {
    for (cell, around) in new.iter_mut().zip(old.windows(3)) {
        *cell = 0.25 * around[0] + 0.5 * around[1] + 0.25 * around[2];
    }
}

fn main() -> Result<()> {
    let worker = Worker::builder().num_sub_workers(1).build()?;
    let (mut rod, mut spare) = (worker.alloc::<f64>(CELLS)?, worker.alloc::<f64>(CELLS)?);
    rod[BLOCK..].iter_mut().step_by(BLOCK).take(15).for_each(|cell| *cell = 100.0);
    let (mut expected, mut heat) = (rod.to_vec(), [0.0]);

    worker.scope(|scope| {
        let (mut old, mut new) = (scope.share(&mut rod), scope.share(&mut spare));
        for _ in 0..STEPS {
            for first in (1..CELLS - 1).step_by(BLOCK) {
                let (from, to) = (first - 1..first + BLOCK + 1, first..first + BLOCK);
                scope.submit((In(old.slice(from)), Out(new.slice(to))), |(a, b)| diffuse(a, b))?;
            }
            (old, new) = (new, old);
        }
        let args = (In(old), Out(scope.share(&mut heat)));
        scope.submit_to(Sub::any(), args, (), |(rod, heat), ()| heat[0] = rod.iter().sum())
    })?;

    for _ in 0..STEPS {
        diffuse(&expected.clone(), &mut expected[1..CELLS - 1]);
    }
    assert!(rod[..] == expected[..], "the tasks and a plain loop disagree");
    println!("after {STEPS} steps the rod holds {:.3} of 1500", heat[0]);
    Ok(())
}

#[test]
fn it_runs() -> Result<()> {
    main()
}
