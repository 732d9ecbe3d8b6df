//! Initialisation that runs when the library is loaded. If it ran at first use, one thread could be
//! in the middle of it while another forks, and the child would wait for it forever.

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn at_load() {
        // The work queues share this, behind a `Once`.
        crossbeam_epoch::default_collector();
        // Install these early, since a fork that is under way skips handlers that are added
        // meanwhile. If this fails, creating a worker tries again.
        let _ = super::watch_forks();
    }
    at_load
};
