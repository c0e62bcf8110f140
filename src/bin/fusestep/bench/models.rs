//! The built-in models, with the shapes that their published files have.

type Shapes = Vec<Vec<u64>>;

/// The trainable tensors of a model, in the order of its layers.
pub fn built_in(name: &str) -> Option<Shapes> {
    match name {
        "gpt2" => Some(gpt2()),
        // The matrices that Muon takes. The first two tensors are the embeddings.
        "gpt2-inner" => Some(gpt2().into_iter().skip(2).filter(|shape| shape.len() > 1).collect()),
        "resnet18" => Some(resnet18()),
        "minilm" => Some(minilm()),
        _ => None,
    }
}

fn embedding(entries: u64, width: u64) -> Shapes {
    vec![vec![entries, width]]
}

/// The weights and biases of a layer norm or a batch norm.
fn norm(width: u64) -> Shapes {
    vec![vec![width]; 2]
}

fn linear(inputs: u64, outputs: u64) -> Shapes {
    vec![vec![outputs, inputs], vec![outputs]]
}

fn repeat(times: usize, layers: &[Shapes]) -> Shapes {
    vec![layers.concat(); times].concat()
}

fn gpt2() -> Shapes {
    let width = 768;
    // GPT-2 stores its matrices transposed, with a row for each input.
    let dense = |inputs, outputs| vec![vec![inputs, outputs], vec![outputs]];
    let attention = [norm(width), dense(width, 3 * width), dense(width, width)].concat();
    let perceptron = [norm(width), dense(width, 4 * width), dense(4 * width, width)].concat();
    let layers = repeat(12, &[attention, perceptron]);
    [embedding(50257, width), embedding(1024, width), layers, norm(width)].concat()
}

/// all-MiniLM-L6-v2.
fn minilm() -> Shapes {
    let width = 384;
    let embeddings = [30522, 512, 2].map(|entries| embedding(entries, width)).concat();
    let attention = [repeat(4, &[linear(width, width)]), norm(width)].concat();
    let perceptron = [linear(width, 4 * width), linear(4 * width, width), norm(width)].concat();
    [embeddings, norm(width), repeat(6, &[attention, perceptron]), linear(width, width)].concat()
}

fn resnet18() -> Shapes {
    let convolution =
        |inputs, outputs, side| [vec![vec![outputs, inputs, side, side]], norm(outputs)].concat();
    let mut shapes = convolution(3, 64, 7);
    for (inputs, width) in [(64, 64), (64, 128), (128, 256), (256, 512)] {
        shapes.extend(convolution(inputs, width, 3));
        shapes.extend(convolution(width, width, 3));
        if inputs != width {
            shapes.extend(convolution(inputs, width, 1));
        }
        shapes.extend(repeat(2, &[convolution(width, width, 3)]));
    }
    shapes.extend(linear(512, 1000));
    shapes
}
