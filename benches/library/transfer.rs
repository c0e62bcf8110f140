//! Everything around the steps: starting up, and moving data in and out.

use fusestep::{
    AdamW, Backend, Description, ExportOptions, Group, Precision, Storage, Tensor, TensorId,
};

use crate::support::{LARGE, MANY, New, Suite, describe, ids, random, started, step, timed};

/// From an open device to the end of the first step. A driver's own shader cache still helps:
/// `MESA_SHADER_CACHE_DISABLE=true` switches Mesa's off.
pub fn start_up<B: Backend>(suite: &mut Suite, new: New<B>) {
    let bare = describe(&[(1, 1000)], Storage::Owned);
    let mut clipped = bare.clone();
    clipped.options.max_grad_norm = Some(1.0);
    let mut compact = Description::new(Group::new(AdamW::default()).precision(Precision::COMPACT));
    compact.add_tensor(Tensor::new("0", [1000]));
    for (name, description) in [
        ("start-up/1x1000", bare),
        ("start-up/1x1000 clipped", clipped),
        ("start-up/1x1000 compact", compact),
        ("start-up/1000x1024", describe(&[MANY], Storage::Owned)),
    ] {
        let first_step = |_: &mut _| {
            timed(|| {
                let mut optimizer = new(description.clone());
                step(&mut optimizer);
                optimizer
            })
        };
        // An optimizer that is made and dropped opens the device, which is not to be timed.
        suite.add(name, || drop(new(describe(&[], Storage::Owned))), first_step);
    }
}

pub fn copies<B: Backend>(suite: &mut Suite, new: New<B>) {
    for (count, elements) in [LARGE, MANY] {
        let name = |action| format!("{action}/{count}x{elements}");
        let set_up = || {
            let optimizer = started(new(describe(&[(count, elements)], Storage::Owned)));
            (ids(optimizer.description()), optimizer)
        };
        let values = random(elements, 0);
        suite.add(&name("upload"), set_up, |(ids, optimizer)| {
            timed(|| {
                ids.iter().for_each(|&id| optimizer.write_grads(id, &values).unwrap());
                optimizer.wait().unwrap();
            })
        });
        suite.add(&name("read-back"), set_up, |(ids, optimizer)| {
            timed(|| optimizer.read_weights(&ids[..]).unwrap())
        });
        if count > 1 {
            suite.add(&name("read-back, a call for each"), set_up, |(ids, optimizer)| {
                let read = |&id: &TensorId| optimizer.read_weights(id).unwrap();
                timed(|| ids.iter().map(read).collect::<Vec<_>>())
            });
        }

        // Saving includes waiting for the disk; loading reads from the page cache.
        let saved = || {
            let (optimizer, folder) = (set_up().1, tempfile::tempdir().unwrap());
            let path = folder.path().join("checkpoint");
            optimizer.save(&path).unwrap();
            (optimizer, path, folder)
        };
        suite.add(&name("save"), saved, |(optimizer, path, _)| {
            timed(|| optimizer.save(path).unwrap())
        });
        suite.add(&name("load"), saved, |(optimizer, path, _)| {
            timed(|| optimizer.load(path).and_then(|()| optimizer.wait()).unwrap())
        });

        let exported = || {
            let (optimizer, folder) = (set_up().1, tempfile::tempdir().unwrap());
            optimizer.export_weights(&folder, ExportOptions::default()).unwrap();
            (optimizer, folder)
        };
        suite.add(&name("export weights"), exported, |(optimizer, folder)| {
            timed(|| optimizer.export_weights(folder, ExportOptions::default()).unwrap())
        });
        suite.add(&name("load weights"), exported, |(optimizer, folder)| {
            timed(|| optimizer.load_weights(folder).and_then(|()| optimizer.wait()).unwrap())
        });
    }
}
