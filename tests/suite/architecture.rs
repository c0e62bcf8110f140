//! The library's modules form layers, and no two files depend on each other.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::support::in_repository;

type Module = Vec<String>;

/// Each file of the library that is no test, by its module's path.
fn read_modules(folder: &Path, path: Module, modules: &mut BTreeMap<Module, String>) {
    for entry in std::fs::read_dir(folder).unwrap() {
        let file = entry.unwrap().path();
        let name = file.file_stem().unwrap().to_str().unwrap().to_owned();
        let child = [&path[..], std::slice::from_ref(&name)].concat();
        match &*name {
            "bin" | "lib" | "tests" => {}
            _ if file.is_dir() => read_modules(&file, child, modules),
            "mod" => drop(modules.insert(path.clone(), std::fs::read_to_string(file).unwrap())),
            _ => drop(modules.insert(child, std::fs::read_to_string(file).unwrap())),
        }
    }
}

/// The modules that the `use` lines of `here` name.
fn imports(here: &Module, modules: &BTreeMap<Module, String>) -> BTreeSet<Module> {
    let lines = modules[here].split("\nuse ").skip(1).map(|rest| rest.split(';').next().unwrap());
    let mut found = BTreeSet::new();
    for line in lines.filter(|line| line.starts_with("crate::") || line.starts_with("super::")) {
        let (stem, names) = line.split_once('{').unwrap_or((line, ""));
        for name in names.split([',', '}']) {
            let mut path = Module::new();
            for part in format!("{stem}{}", name.trim()).split("::") {
                match part {
                    "crate" => {}
                    "super" => path = here[..here.len() - 1].to_vec(),
                    _ => path.push(part.into()),
                }
            }
            // A folder's `mod.rs` only lists its files.
            let is_file = |path: &&[String]| modules.contains_key(*path) && !here.starts_with(path);
            found.extend(
                (1..=path.len())
                    .rev()
                    .map(|len| &path[..len])
                    .find(is_file)
                    .map(<[String]>::to_vec),
            );
        }
    }
    found
}

#[test]
fn each_module_uses_only_those_before_it() {
    let source = in_repository("src");
    let mut modules = BTreeMap::new();
    read_modules(&source, Vec::new(), &mut modules);
    let mut graph: BTreeMap<_, _> =
        modules.keys().map(|module| (module, imports(module, &modules))).collect();
    assert!(graph.values().map(BTreeSet::len).sum::<usize>() > 300);

    let root = std::fs::read_to_string(source.join("lib.rs")).unwrap();
    let layer = |module: &Module| root.find(&format!("mod {};", module[0])).unwrap();
    for (module, used) in &graph {
        let upward: Vec<_> = used.iter().filter(|used| layer(used) > layer(module)).collect();
        assert!(upward.is_empty(), "{module:?} uses {upward:?}");
    }
    // Files that use no remaining one are taken away, until only cycles could be left.
    while let Some((&leaf, _)) = graph.iter().find(|(_, used)| used.is_empty()) {
        graph.remove(leaf);
        graph.values_mut().for_each(|used| _ = used.remove(leaf));
    }
    assert!(graph.is_empty(), "these files are in a cycle, or use one: {graph:?}");
}
