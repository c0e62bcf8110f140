// The second half of `../build`: from wasm-bindgen's output to the package and the page.

import { execFileSync } from "node:child_process";
import { cpSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { pathToFileURL } from "node:url";
import { gzipSync } from "node:zlib";
import { buildSync } from "esbuild";
import { ruleTypes } from "./rule-types.js";
import { withShortShaders } from "./shaders.js";

const GLUE = "target/glue/fusestep_bindings";
const WASM = "dist/fusestep.wasm";

/** `src/scope.ts` says why. */
const SHADOWS = `import {
  scope as self, OffscreenCanvas, GPUValidationError, GPUInternalError, GPUOutOfMemoryError,
} from "../scope.js";\n`;

/** What Rust's WebAssembly target uses by default. */
const FEATURES = [
  "bulk-memory",
  "multivalue",
  "nontrapping-float-to-int",
  "reference-types",
  "sign-ext",
];

/** Similar functions compress best when they stay whole, and lie side by side. */
const FOR_SIZE = [
  "-Oz",
  "--one-caller-inline-max-function-size=0",
  "--reorder-functions-by-name",
  "--strip-debug",
];

function run(tool: string, ...args: string[]): void {
  execFileSync(`node_modules/.bin/${tool}`, args, { stdio: "inherit" });
}

async function buildPackage(): Promise<void> {
  const features = FEATURES.map((feature) => `--enable-${feature}`);
  writeFileSync(WASM, withShortShaders(readFileSync(`${GLUE}_bg.wasm`)));
  run("wasm-opt", ...FOR_SIZE, ...features, WASM, "-o", WASM);
  const wasm = readFileSync(WASM);

  writeFileSync("src/generated/glue.js", SHADOWS + readFileSync(`${GLUE}.js`, "utf8"));
  cpSync(`${GLUE}.d.ts`, "src/generated/glue.d.ts");
  const core = await import(pathToFileURL(`${GLUE}.js`).href);
  core.initSync({ module: wasm });
  writeFileSync("src/generated/rules.ts", ruleTypes(core));

  buildSync({
    entryPoints: ["src/index.ts"],
    outfile: "dist/fusestep.js",
    bundle: true,
    format: "esm",
    target: "es2022",
  });
  run("tsc", "--project", "src");
  for (const licence of ["LICENSE-MIT", "LICENSE-APACHE"])
    cpSync(`../../${licence}`, `dist/${licence}`);
  console.log(`${WASM}: ${wasm.length} bytes, and ${gzipSync(wasm).length} gzipped`);
}

/** The page loads the package as any page without a bundler does, through its import map. */
function buildPage(): void {
  for (const file of ["fusestep.js", "fusestep.wasm"]) cpSync(`dist/${file}`, `page/pkg/${file}`);
  cpSync("target/glue/fusestep_check_bg.wasm", "page/pkg/check.wasm");
  buildSync({
    entryPoints: ["page/src/main.ts"],
    outdir: "page/pkg",
    bundle: true,
    minify: true,
    format: "esm",
    target: "es2022",
    external: ["fusestep"],
    loader: { ".wgsl": "text" },
  });
}

for (const folder of ["dist", "src/generated", "page/pkg"]) {
  rmSync(folder, { recursive: true, force: true });
  mkdirSync(folder);
}
await buildPackage();
buildPage();
