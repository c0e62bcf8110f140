// What the bundler makes of these files.

declare module "*.wgsl" {
  const source: string;
  export default source;
}

declare module "*.css";
