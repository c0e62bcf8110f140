// An array that the tensor does not have. It takes no binding, and compilers drop what feeds it.

fn load_NAME(chunk: Chunk, quad: Quad) -> vec4u {
    return vec4(0u);
}

fn store_NAME(chunk: Chunk, quad: Quad, words: vec4u) {}
