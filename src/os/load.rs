//! What is set up as the library is loaded. Done at first use, it could be under way in one thread
//! as another forks, and the child would wait for it for good.

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn at_load() {
        // The work queues share this, behind a `Once`.
        crossbeam_epoch::default_collector();
        // A fork that has begun skips handlers that come later. After a failure, a worker retries.
        let _ = super::watch_forks();
    }
    at_load
};
