// The update of a rule that does not pool.

fn open_pool(chunk: Chunk) {}

fn is_pooled() -> bool {
    return false;
}
