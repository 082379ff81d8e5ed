//! One KVM microVM in one process.
