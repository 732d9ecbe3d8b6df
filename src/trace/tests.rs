//! Tests on synthetic events.
