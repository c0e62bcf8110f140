// One matrix product for each matrix of a batch. Twin: `Product` in src/rules/iteration.rs.
//
// All sizes are padded to multiples of four, and are counted here in blocks of 4 x 4 elements. A
// workgroup computes a tile of 16 x 16 blocks, and each of its threads four of those blocks. So a
// thread does 64 multiply-adds for every four vectors that it reads from workgroup memory.

// Where a batch's matrices lie in one buffer, in vectors of four.
struct Layout {
    size: u32,
    row: u32,
    // Whether the product takes the transpose.
    transposed: u32,
    padding: u32,
}

struct Product {
    left: Layout,
    right: Layout,
    result: Layout,
    matrices: u32,
    rows: u32,
    columns: u32,
    symmetric: u32,
    // A long sum is split over dispatches, and each later one adds to the result.
    depth_start: u32,
    depth_end: u32,
    scale: f32,
    left_share: f32,
    diagonal: f32,
}

@group(0) @binding(0) var<uniform> product: Product;
@group(0) @binding(1) var<storage, read> left: array<vec4f>;
@group(0) @binding(2) var<storage, read> right: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> result: array<vec4f>;

const TILE = 16u;
// A thread's blocks lie half a tile apart, so that neighbours read neighbouring vectors.
const HALF = TILE / 2u;
// The blocks of depth in one round. Half the threads bring a block of the left factor each, and
// the others one of the right.
const ROUND = THREADS / TILE / 2u;
const TERMS = 4u * ROUND;

// Two stages, so that one can be filled while the other is read. A stage has the tile's rows of the
// left factor for each term of a round, and then its columns of the right one. With nested arrays,
// naga's range checks are the same for all terms, and so are done once.
var<workgroup> staged: array<array<array<vec4f, TILE>, 2u * TERMS>, 2>;

// Its four rows.
struct Block {
    a: vec4f,
    b: vec4f,
    c: vec4f,
    d: vec4f,
}

fn transposed(block: Block) -> Block {
    let flipped = transpose(mat4x4f(block.a, block.b, block.c, block.d));
    return Block(flipped[0], flipped[1], flipped[2], flipped[3]);
}

fn add_block(sum: Block, block: Block, factor: f32) -> Block {
    return Block(
        add_scaled(sum.a, block.a, factor),
        add_scaled(sum.b, block.b, factor),
        add_scaled(sum.c, block.c, factor),
        add_scaled(sum.d, block.d, factor),
    );
}

fn block_start(of_matrices: Layout, matrix: u32, row: u32, column: u32) -> u32 {
    return matrix * of_matrices.size + 4u * row * of_matrices.row + column;
}

fn left_block(matrix: u32, row: u32, column: u32) -> Block {
    let at = block_start(product.left, matrix, row, column);
    let stride = product.left.row;
    return Block(left[at], left[at + stride], left[at + 2u * stride], left[at + 3u * stride]);
}

fn right_block(matrix: u32, row: u32, column: u32) -> Block {
    let at = block_start(product.right, matrix, row, column);
    let stride = product.right.row;
    return Block(right[at], right[at + stride], right[at + 2u * stride], right[at + 3u * stride]);
}

fn store_block(matrix: u32, row: u32, column: u32, block: Block) {
    let at = block_start(product.result, matrix, row, column);
    result[at] = block.a;
    result[at + product.result.row] = block.b;
    result[at + 2u * product.result.row] = block.c;
    result[at + 3u * product.result.row] = block.d;
}

// Which blocks a thread brings.
struct Errand {
    matrix: u32,
    is_left: bool,
    // A row of the left factor, or a column of the right one.
    side: u32,
    // Whether depth runs along the stored rows, so that a block must be transposed.
    flips: bool,
}

// This only loads, so that the loads stay in flight until the block is staged.
fn fetch(errand: Errand, depth: u32) -> Block {
    let place = select(vec2(depth, errand.side), vec2(errand.side, depth), errand.flips);
    var block = Block();
    if depth < product.depth_end && errand.side < select(product.columns, product.rows, errand.is_left) {
        if errand.is_left {
            block = left_block(errand.matrix, place.x, place.y);
        } else {
            block = right_block(errand.matrix, place.x, place.y);
        }
    }
    return block;
}

fn put(stage: u32, thread: u32, errand: Errand, block: Block) {
    let term = thread / TILE * 4u;
    let side = thread % TILE;
    let flipped = transposed(block);
    staged[stage][term][side] = select(block.a, flipped.a, errand.flips);
    staged[stage][term + 1u][side] = select(block.b, flipped.b, errand.flips);
    staged[stage][term + 2u][side] = select(block.c, flipped.c, errand.flips);
    staged[stage][term + 3u][side] = select(block.d, flipped.d, errand.flips);
}

fn add_outer(sum: Block, rows: vec4f, columns: vec4f) -> Block {
    return Block(
        fma(rows.xxxx, columns, sum.a),
        fma(rows.yyyy, columns, sum.b),
        fma(rows.zzzz, columns, sum.c),
        fma(rows.wwww, columns, sum.d),
    );
}

struct Sums {
    top_left: Block,
    top_right: Block,
    bottom_left: Block,
    bottom_right: Block,
}

// `own` has the row and the column of the thread's first block in the tile.
fn add_term(sums: Sums, stage: u32, term: u32, own: vec2u) -> Sums {
    let top = staged[stage][term][own.x];
    let bottom = staged[stage][term][own.x + HALF];
    let near = staged[stage][TERMS + term][own.y];
    let far = staged[stage][TERMS + term][own.y + HALF];
    return Sums(
        add_outer(sums.top_left, top, near),
        add_outer(sums.top_right, top, far),
        add_outer(sums.bottom_left, bottom, near),
        add_outer(sums.bottom_right, bottom, far),
    );
}

// The loop is written out, because naga's guard against endless loops keeps compilers from doing so.
fn add_four_terms(sums: Sums, stage: u32, first: u32, own: vec2u) -> Sums {
    let two = add_term(add_term(sums, stage, first, own), stage, first + 1u, own);
    return add_term(add_term(two, stage, first + 2u, own), stage, first + 3u, own);
}

// A block below the diagonal of a symmetric result is stored in its mirrored place too.
fn finish(matrix: u32, row: u32, column: u32, sum: Block) {
    let symmetric = product.symmetric != 0u;
    if row >= product.rows || column >= product.columns || (symmetric && column > row) {
        return;
    }
    var block = Block();
    if product.depth_start != 0u {
        let at = block_start(product.result, matrix, row, column);
        let stride = product.result.row;
        block = Block(result[at], result[at + stride], result[at + 2u * stride], result[at + 3u * stride]);
    } else if product.left_share != 0.0 {
        block = add_block(block, left_block(matrix, row, column), product.left_share);
    }
    if row == column && product.depth_start == 0u {
        let unit = vec2(1.0, 0.0);
        block = add_block(block, Block(unit.xyyy, unit.yxyy, unit.yyxy, unit.yyyx), product.diagonal);
    }
    block = add_block(block, sum, product.scale);
    store_block(matrix, row, column, block);
    if symmetric && column < row {
        store_block(matrix, column, row, transposed(block));
    }
}

@compute @workgroup_size(THREADS)
fn multiply(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let index = workgroup_index(id, grid);
    let tiles = (vec2(product.rows, product.columns) + TILE - 1u) / TILE;
    let matrix = index / (tiles.x * tiles.y);
    let first_row = index / tiles.y % tiles.x * TILE;
    let first_column = index % tiles.y * TILE;
    if matrix >= product.matrices || (product.symmetric != 0u && first_column > first_row) {
        return;
    }

    let is_left = thread < THREADS / 2u;
    let flips = select(product.right.transposed != 0u, product.left.transposed == 0u, is_left);
    let errand = Errand(matrix, is_left, select(first_column, first_row, is_left) + thread % TILE, flips);
    let own_depth = thread / TILE % ROUND;
    let own = vec2(thread / HALF, thread % HALF);

    var sums = Sums();
    var next = fetch(errand, product.depth_start + own_depth);
    for (var depth = product.depth_start; depth < product.depth_end; depth += ROUND) {
        let stage = depth / ROUND % 2u;
        put(stage, thread, errand, next);
        workgroupBarrier();
        next = fetch(errand, depth + ROUND + own_depth);
        sums = add_four_terms(add_four_terms(sums, stage, 0u, own), stage, 4u, own);
    }
    let first = vec2(first_row, first_column) + own;
    finish(matrix, first.x, first.y, sums.top_left);
    finish(matrix, first.x, first.y + HALF, sums.top_right);
    finish(matrix, first.x + HALF, first.y, sums.bottom_left);
    finish(matrix, first.x + HALF, first.y + HALF, sums.bottom_right);
}
