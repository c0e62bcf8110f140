//! Every rule, feature and format agrees with the f64 reference, and a wrong one would not.

use fusestep::verify;

use crate::support::on_both;

on_both! {
    fn every_check_passes(new) {
        for check in verify::checks() {
            let comparison = check.run(new(check.description()).unwrap()).unwrap();
            assert!(comparison.passed(), "{}: {comparison}", check.name());
        }
    }
}
