//! The Lambda API and the life cycle of instances.
