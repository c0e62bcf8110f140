//! Tensors that come and go one by one. Divide a time by its count to compare the counts.

use fusestep::{Backend, Optimizer, Storage, Tensor, TensorId};

use crate::support::{New, Suite, describe, ids, step, timed};

const ELEMENTS: usize = 64;

fn add<B: Backend>(optimizer: &mut Optimizer<B>, index: usize) -> TensorId {
    optimizer.add_tensor(Tensor::new(index.to_string(), [ELEMENTS])).unwrap()
}

pub fn one_by_one<B: Backend>(suite: &mut Suite, new: New<B>) {
    for count in [1000, 10_000] {
        let name = |action| format!("change/{count}x{ELEMENTS} {action}");
        let with_tensors = |count| {
            let mut optimizer = new(describe(&[(count, ELEMENTS)], Storage::Owned));
            step(&mut optimizer);
            optimizer
        };
        suite.add(
            &name("added one by one"),
            || (),
            |()| {
                let mut optimizer = with_tensors(0);
                timed(|| {
                    for index in 0..count {
                        add(&mut optimizer, index);
                    }
                    optimizer.wait().unwrap();
                })
            },
        );
        // Each call takes time in proportion to the tensors that stay, so only the first 100 go.
        suite.add(
            &name("with 100 removed one by one"),
            || (),
            |()| {
                let mut optimizer = with_tensors(count);
                let ids = ids(optimizer.description());
                timed(|| {
                    ids[..100].iter().for_each(|&id| optimizer.remove_tensors(&[id]).unwrap());
                    optimizer.wait().unwrap();
                })
            },
        );
        suite.add(
            &name("removed at once"),
            || (),
            |()| {
                let mut optimizer = with_tensors(count);
                let ids = ids(optimizer.description());
                timed(|| optimizer.remove_tensors(&ids).and_then(|()| optimizer.wait()).unwrap())
            },
        );

        suite.add(&name("stepped"), || with_tensors(count), step);
        // `write_state` allocates each tensor's state in turn, as a step after each would, but sooner.
        let grown = || {
            let mut optimizer = with_tensors(1);
            let state = optimizer.read_state(optimizer.find("0").unwrap()).unwrap();
            for index in 1..count {
                let id = add(&mut optimizer, index);
                optimizer.write_state(id, &state).unwrap();
            }
            step(&mut optimizer);
            optimizer
        };
        suite.add(&name("stepped after growing one by one"), grown, step);
        suite.add(
            &name("stepped with one just added"),
            || with_tensors(count),
            |optimizer| {
                let mut id = None;
                let elapsed = timed(|| id = Some(add(optimizer, count))) + step(optimizer);
                optimizer.remove_tensors(id.as_slice()).unwrap();
                step(optimizer);
                elapsed
            },
        );
    }
}
