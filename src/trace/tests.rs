//! The recorder with real threads, and the analysis and exports on made-up events.

use std::collections::HashSet;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

use super::critical::CriticalPath;
use super::event::Event;
use super::recorder::Recording;
use super::timeline::{Outcome, Timeline};
use super::{Mark, Names, TraceFormat, TraceWriter, Tracer, chrome, dot, summary};
use crate::call::{Place, WorkerType};
use crate::limits::MAX_TRACE_EVENTS;
use crate::{ErrorKind, clock};

fn trace_of(tracer: &Tracer) -> crate::Result<super::Trace> {
    Ok(super::Trace::new(vec![tracer.excerpt(0, Vec::new())?], Names::default()))
}

fn thread_place(index: u32) -> Place {
    Place { worker_type: WorkerType::Thread, index, device_id: -1, host: 0 }
}

fn started(max_events: usize) -> Tracer {
    let tracer = Tracer::default();
    tracer.start(Some(max_events)).unwrap();
    tracer
}

fn attempt(task: u64, lane: u16, start: u64, end: u64, ok: bool) -> Event {
    Event::Run { task, callable: 0, worker: (WorkerType::Thread, lane), times: [start, end], ok }
}

fn run(task: u64, lane: u16, start: u64, end: u64) -> Event {
    attempt(task, lane, start, end, true)
}

fn edge(from: u64, to: u64) -> Event {
    Event::Edge { from, to }
}

fn nest(parent: u64, child: u64) -> Event {
    Event::Nest { parent, child }
}

fn mark(task: u64, what: Mark, time: u64) -> Event {
    Event::Mark { task, callable: 0, what, time }
}

fn timeline(events: &[Event], names: &[String]) -> Timeline<'static> {
    let names = Box::leak(Box::new((0..).zip(names.iter().cloned()).collect::<Names>()));
    let recording = Recording { events: events.to_vec(), ..Recording::default() };
    Timeline::new(recording, names, &[0, 1, 2].map(thread_place))
}

/// The critical path as task ids and their times.
fn path(events: &[Event]) -> Vec<(u64, u64)> {
    let timeline = timeline(events, &[]);
    let path = CriticalPath::of(&timeline);
    assert_eq!(path.length, path.steps.iter().map(|step| step.1).sum::<u64>());
    path.steps.iter().map(|&(node, time)| (timeline.nodes[node as usize].id, time)).collect()
}

/// Chrome, DOT and summary.
fn exports(timeline: &Timeline<'_>) -> [String; 3] {
    let path = CriticalPath::of(timeline);
    let mut texts = [Vec::new(), Vec::new(), Vec::new()];
    chrome::write(&mut texts[0], timeline, &path).unwrap();
    dot::write(&mut texts[1], timeline, &path).unwrap();
    summary::write(&mut texts[2], timeline, &path).unwrap();
    texts.map(|text| String::from_utf8(text).unwrap())
}

fn words(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn every_kind_of_event_survives_encoding() {
    let mut events =
        vec![edge(u64::MAX, 1), Event::Join { member: 2, join: u64::MAX }, nest(1, u64::MAX)];
    let marks = [Mark::Event, Mark::Launch, Mark::Cancelled, Mark::Lost];
    events.extend(marks.map(|what| mark(7, what, 9)));
    for kind in [WorkerType::Chip, WorkerType::Sub, WorkerType::Dist, WorkerType::Thread] {
        let (callable, worker, times) = (u32::MAX, (kind, 1023), [3, u64::MAX]);
        events.extend([true, false].map(|ok| Event::Run { task: 5, callable, worker, times, ok }));
    }
    for event in events {
        assert_eq!(Event::decode(event.encode()), Some(event));
    }
    assert_eq!(Event::decode([0, 1, 2, 3]), None);
}

#[test]
fn misuse_is_refused_and_changes_nothing() {
    let tracer = Tracer::default();
    TraceWriter::default().edge(&tracer, 1, 2);
    let write = |path: &str| {
        trace_of(&tracer)
            .and_then(|trace| trace.write(TraceFormat::Dot, Path::new(path)))
            .unwrap_err()
    };
    assert_eq!(
        tracer.start(Some(MAX_TRACE_EVENTS + 1)).unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );
    assert!(!tracer.is_on());
    assert_eq!(write("").kind(), ErrorKind::InvalidArgument);
    tracer.start(None).unwrap();
    let missing = std::env::temp_dir().join("distworker-no-such-directory/trace.dot");
    let error = write(missing.to_str().unwrap());
    assert_eq!(error.kind(), ErrorKind::System);
    assert!(error.message().contains(missing.to_str().unwrap()), "{error}");
}

#[test]
fn stop_keeps_recording_and_start_forgets() {
    let (tracer, mut writer) = (started(1000), TraceWriter::default());
    (1..100).for_each(|id| writer.edge(&tracer, id, id + 1));
    tracer.stop();
    assert!(!tracer.is_on());
    writer.nest(&tracer, 1, 2);
    assert_eq!(tracer.recording().unwrap().events.len(), 100);
    tracer.start(Some(1000)).unwrap();
    writer.edge(&tracer, 8, 9);
    assert_eq!(tracer.recording().unwrap().events, [edge(8, 9)]);
}

#[test]
fn every_event_is_kept_or_counted_and_idle_pens_waste_little() {
    const CAPACITY: usize = 100_000;
    let tracer = started(CAPACITY);
    let mut idle: Vec<TraceWriter> = (0..2000).map(|_| TraceWriter::default()).collect();
    for writer in &mut idle {
        (0..33).for_each(|_| writer.edge(&tracer, 1, 2));
    }
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let mut writer = TraceWriter::default();
                (0..CAPACITY).for_each(|_| writer.edge(&tracer, 3, 4));
            });
        }
    });
    let Recording { events, dropped, .. } = tracer.recording().unwrap();
    assert_eq!(events.len() + dropped as usize, 2000 * 33 + 4 * CAPACITY);
    assert!((CAPACITY * 16 / 17..=CAPACITY).contains(&events.len()), "{}", events.len());
}

#[test]
fn restarts_and_reads_never_see_a_torn_event() {
    let (tracer, done) = (started(50_000), AtomicBool::new(false));
    let mut torn = 0;
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                let mut writer = TraceWriter::default();
                (1..)
                    .take_while(|_| !done.load(Relaxed))
                    .for_each(|id| writer.edge(&tracer, id, !id));
            });
        }
        for _ in 0..50 {
            tracer.start(Some(50_000)).unwrap();
            thread::yield_now();
            let is_whole =
                |event: &&Event| matches!(event, Event::Edge { from, to } if *to == !*from);
            torn += tracer.recording().unwrap().events.iter().filter(|e| !is_whole(e)).count();
        }
        done.store(true, Relaxed);
    });
    assert_eq!(torn, 0);
}

#[test]
fn ticks_become_nanoseconds_and_nonsense_becomes_an_instant() {
    let before = clock::now();
    let (tracer, mut writer) = (started(100), TraceWriter::default());
    let start = clock::ticks();
    thread::sleep(Duration::from_millis(20));
    let end = clock::ticks();
    for ticks in [[start, end], [0, end], [start, u64::MAX], [end, start], [0, u64::MAX]] {
        writer.run(&tracer, 1, 0, thread_place(0), ticks, true);
    }
    let recording = tracer.recording().unwrap();
    let elapsed = clock::now() - before;
    let length = |event: &Event| match *event {
        Event::Run { times: [start, end], .. } if end <= elapsed => end - start,
        _ => panic!("{event:?}"),
    };
    let lengths: Vec<u64> = recording.events.iter().map(length).collect();
    assert!(lengths[0] >= 19 * clock::MS, "{lengths:?}");
    assert_eq!((&lengths[1..], recording.clamped), (&[0; 4][..], 4));
}

#[test]
fn write_all_appends_to_the_prefix() {
    let directory = std::env::temp_dir().join(format!("distworker-trace-{}", std::process::id()));
    fs::create_dir_all(&directory).unwrap();
    let tracer = started(1);
    let mut writer = TraceWriter::default();
    (1..=4).for_each(|id| writer.mark(&tracer, id, Mark::Event, 0));
    trace_of(&tracer).unwrap().write_all(&directory.join("run.1")).unwrap();
    for (suffix, loss) in
        [("json", r#""dropped_events":3"#), ("dot", "3 events dropped"), ("txt", "3 dropped")]
    {
        let text = fs::read_to_string(directory.join(format!("run.1.{suffix}"))).unwrap();
        assert!(text.contains(loss), "{text}");
    }
    fs::remove_dir_all(directory).unwrap();
}

#[test]
fn the_path_takes_the_longer_arm_and_ignores_stray_edges() {
    let runs = [run(9, 0, 0, 10), run(2, 0, 10, 15), run(7, 1, 20, 50), run(4, 0, 60, 61)];
    let edges = [(9, 2), (9, 7), (2, 4), (7, 4), (7, 4), (99, 9), (4, 98), (4, 4)];
    let events = [&edges.map(|(from, to)| edge(from, to))[..], &runs].concat();
    assert_eq!(path(&events), [(9, 10), (7, 30), (4, 1)]);
    assert_eq!(timeline(&events, &[]).edges.len(), 4);
}

#[test]
fn the_path_goes_through_nested_tasks_and_launches() {
    let helped =
        [run(1, 0, 0, 100), run(2, 0, 10, 95), nest(1, 2), run(3, 1, 100, 101), edge(1, 3)];
    assert_eq!(path(&helped), [(1, 10), (2, 85), (1, 5), (3, 1)]);

    let replayed = [run(1, 0, 0, 5), run(3, 0, 6, 16), run(4, 1, 20, 40), run(5, 0, 50, 51)];
    let links =
        [mark(2, Mark::Launch, 41), edge(1, 2), nest(2, 3), nest(2, 4), edge(3, 4), edge(2, 5)];
    let expected = [(1, 5), (2, 0), (3, 10), (4, 20), (2, 0), (5, 1)];
    assert_eq!(path(&[&replayed[..], &links].concat()), expected);
}

#[test]
fn members_count_once_and_retries_add_up() {
    let group = [attempt(1, 0, 0, 10, false), run(1, 1, 2, 12)];
    let retried = [attempt(1, 0, 0, 10, false), run(1, 1, 30, 35)];
    assert_eq!((path(&group), path(&retried)), (vec![(1, 12)], vec![(1, 15)]));
    assert_eq!(timeline(&group, &[]).nodes[0].outcome, Outcome::Failed);
    assert_eq!(timeline(&retried, &[]).nodes[0].outcome, Outcome::Succeeded);
}

#[test]
fn neither_a_cycle_nor_a_deep_graph_stops_the_analysis() {
    let cycle =
        [run(1, 0, 0, 5), run(2, 0, 5, 9), run(3, 0, 9, 11), edge(1, 2), edge(2, 3), edge(3, 2)];
    assert_eq!(path(&cycle), [(1, 5)]);
    let chain: Vec<_> = (1..=100_000).flat_map(|n| [run(n, 0, n, n + 1), edge(n, n + 1)]).collect();
    assert_eq!(path(&chain).len(), 100_000);
}

#[test]
fn random_graphs_agree_with_the_definitions() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut events, mut ends, mut depths) = (Vec::new(), Vec::new(), Vec::new());
        let mut busy: [HashSet<u64>; 3] = Default::default();
        let id = |index: usize| (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        // With `overlap`, runs share lanes at will, and only bounds on the path are known.
        let (overlap, mut free) = (seed % 2 == 0, [0; 3]);
        for task in 0..40 {
            let lane = random.usize(..3);
            let (mut start, mut depth) = (if overlap { 0 } else { free[lane] }, 0);
            for earlier in (0..task).filter(|_| random.u8(..10) == 0) {
                events.push(edge(id(earlier), id(task)));
                (start, depth) = (start.max(ends[earlier]), depth.max(depths[earlier]));
            }
            start += random.u64(..5);
            free[lane] = start + random.u64(..20);
            events.push(run(id(task), lane as u16, start, free[lane]));
            busy[lane].extend(start..free[lane]);
            ends.push(free[lane]);
            depths.push(depth + free[lane] - start);
        }
        random.shuffle(&mut events);
        let timeline = timeline(&events, &[]);
        let (length, longest) = (CriticalPath::of(&timeline).length, *depths.iter().max().unwrap());
        assert!(length <= timeline.wall() && length <= longest, "seed {seed}");
        assert!(overlap || length == longest, "seed {seed}");
        for (lane, busy) in timeline.lanes.iter().zip(busy) {
            assert_eq!(lane.busy, busy.len() as u64, "seed {seed}");
        }
    }
}

#[test]
fn chrome_nests_what_nests_and_spills_what_overlaps() {
    let events =
        [run(1, 0, 0, 9000), run(2, 0, 1001, 2000), attempt(3, 0, 8000, 12000, false), edge(2, 3)];
    let [json, ..] = exports(&timeline(&events, &["f".into()]));
    for expected in [
        r#""tid":2,"name":"thread_name","args":{"name":"thread 0 +1"}"#,
        r#""tid":4,"name":"thread_name","args":{"name":"thread 2"}"#,
        r#""tid":1,"ts":1.001,"dur":0.999,"cat":"task","name":"f","#,
        r#""tid":2,"ts":8.0,"dur":4.0,"cat":"task","name":"f (failed)""#,
        r#""ph":"s","pid":1,"tid":1,"ts":1.001,"id":1,"#,
        r#""ph":"f","bp":"e","pid":1,"tid":2,"ts":8.0,"id":1,"#,
    ] {
        assert!(json.contains(expected), "{expected} is not in {json}");
    }
}

#[test]
fn names_stay_text() {
    let names = ["a\"b\\N\n\x1b<&lt;é".into()];
    let [json, dot, text] = exports(&timeline(&[run(1, 0, 0, 5)], &names));
    assert!(json.contains(r#""a\"b\\N\n\u001b\u003c&lt;é""#), "{json}");
    assert!(dot.contains(r#"label="a\"b\\N\\n\\u{1b}<&amp;lt;é\n5 ns""#), "{dot}");
    assert!(text.contains(r#"a"b\N\n\u{1b}<&lt;é"#), "{text}");
}

#[test]
fn a_large_graph_is_cut_and_says_so() {
    let runs = (1..=600).map(|n| run(n, 0, n, n + 1));
    let edges = (1..=600).flat_map(|n| (1..=5).map(move |step| edge(n, n + step)));
    let [_, dot, _] = exports(&timeline(&runs.chain(edges).collect::<Vec<_>>(), &[]));
    assert_eq!(dot.matches("tooltip").count(), dot::MAX_NODES);
    assert_eq!(dot.matches(" -> ").count(), dot::MAX_ARROWS);
    assert!(dot.contains("left out: the last 100 nodes to start, and 985 arrows"));
    assert!(dot.contains("t499 -> t500 [style=solid, color"), "the critical path is kept");
}

#[test]
fn the_summary_adds_up() {
    let runs = [run(1, 0, 100, 500), run(2, 0, 500, 900), attempt(3, 1, 100, 300, false)];
    let rest = [edge(1, 2), edge(3, 4), mark(4, Mark::Cancelled, 300)];
    let [.., text] = exports(&timeline(&[runs, rest].concat(), &["f".into()]));
    for expected in [
        "tasks 4 (1 failed, 0 lost, 1 cancelled)",
        "wall time 800 ns work 1.00 us",
        "critical path 800 ns (100.0%",
        "time f 2 800 ns",
        "f 3 1.00 us 100.0% 333 ns 400 ns 800 ns",
        "thread 0 2 800 ns 0.0% thread 1 1 200 ns 75.0% thread 2 0 0 ns 100.0%",
    ] {
        assert!(words(&text).contains(expected), "{expected} is not in {text}");
    }
    let [.., empty] = exports(&timeline(&[], &[]));
    assert!(words(&empty).contains("wall time 0 ns"), "{empty}");
}

/// Tasks 1 to `count`, of which the first is the longest and the last ends last, and as many that
/// depend on all of them through two joins.
fn fan(count: u64) -> Vec<Event> {
    let (inner, outer) = (u64::MAX, u64::MAX - 1);
    let mut events = vec![Event::Join { member: inner, join: outer }, run(1, 0, 0, 50)];
    for task in 1..=count {
        events.push(Event::Join { member: task, join: if task < count { inner } else { outer } });
        events.extend((task > 1).then(|| run(task, 1, 50 + task, 51 + task)));
        let start = 100 + count + 2 * task;
        events.extend([edge(outer, count + task), run(count + task, 2, start, start + 1)]);
    }
    events
}

#[test]
fn a_join_is_shown_as_the_edges_that_it_stands_for() {
    let timeline = timeline(&fan(3), &[]);
    let id = |node: u32| timeline.nodes[node as usize].id;
    let edges: HashSet<_> = timeline.edges.iter().map(|&(from, to)| (id(from), id(to))).collect();
    assert_eq!(edges, (1..=3).flat_map(|from| (4..=6).map(move |to| (from, to))).collect());
    assert_eq!(timeline.nodes.len(), 6);
}

#[test]
fn too_many_edges_through_joins_are_abridged_but_for_the_critical_path() {
    let events = fan(2000);
    let timeline = timeline(&events, &[]);
    assert_eq!(timeline.edges.len(), 2000);
    assert!(timeline.edges.iter().all(|&(from, _)| timeline.nodes[from as usize].id == 2000));
    assert!(matches!(path(&events)[..], [(1, 50), (2001.., 1)]));
}
