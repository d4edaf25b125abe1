//! Settings that hold on one thread while a closure runs.

use std::{cell::Cell, thread::LocalKey};

/// Runs `work` with `setting` set to `value`, and restores it afterwards, also after a panic.
pub(crate) fn with<V, T>(
    setting: &'static LocalKey<Cell<V>>,
    value: V,
    work: impl FnOnce() -> T,
) -> T {
    struct Restore<V: 'static>(&'static LocalKey<Cell<V>>, Option<V>);
    impl<V> Drop for Restore<V> {
        fn drop(&mut self) {
            self.1.take().into_iter().for_each(|earlier| self.0.set(earlier));
        }
    }
    let _restore = Restore(setting, Some(setting.replace(value)));
    work()
}
