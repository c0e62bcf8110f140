// The picture to learn, and the pictures that the network draws.

/** Larger pictures are shrunk to this many pixels a side. The network is too small for more. */
const MAX_SIDE = 128;

export interface Picture {
  width: number;
  height: number;
  /** Row by row: red, green and blue from 0 to 1, and a fourth value to fill a `vec4f`. */
  pixels: Float32Array<ArrayBuffer>;
}

type Pen = OffscreenCanvasRenderingContext2D;

function painted(width: number, height: number, paint: (pen: Pen) => void): Picture {
  const pen = new OffscreenCanvas(width, height).getContext("2d") as Pen;
  // The network knows nothing of transparency.
  pen.fillStyle = "white";
  pen.fillRect(0, 0, width, height);
  paint(pen);
  const { data } = pen.getImageData(0, 0, width, height);
  return { width, height, pixels: Float32Array.from(data, (byte) => byte / 255) };
}

/** A sunset over hills. */
export function landscape(): Picture {
  return painted(MAX_SIDE, MAX_SIDE, (pen) => {
    const sky = pen.createLinearGradient(0, 0, 0, 90);
    sky.addColorStop(0, "#26338c");
    sky.addColorStop(1, "#ff8c4d");
    const shapes: [string | CanvasGradient, string][] = [
      [sky, "M0 0H128V128H0Z"],
      ["#fff2a6", "M70 44a16 16 0 1 0 32 0a16 16 0 1 0 -32 0"],
      ["#664073", "M0 78L28 48L52 76L68 64L92 84L112 66L128 78V128H0Z"],
      ["#1f5a80", "M0 98H128V128H0Z"],
      ["#143326", "M0 88Q40 80 76 128H0Z"],
    ];
    for (const [colour, outline] of shapes) {
      pen.fillStyle = colour;
      pen.fill(new Path2D(outline));
    }
  });
}

/** Reads whatever this browser can show as an image. */
export async function readPicture(file: Blob): Promise<Picture> {
  const image = new Image();
  image.src = URL.createObjectURL(file);
  try {
    await image.decode();
  } catch {
    throw new Error("it is not a picture that this browser can read");
  } finally {
    URL.revokeObjectURL(image.src);
  }
  const scale = Math.min(1, MAX_SIDE / Math.max(image.width, image.height));
  const scaled = (side: number): number => Math.max(1, Math.round(side * scale));
  const [width, height] = [scaled(image.width), scaled(image.height)];
  return painted(width, height, (pen) => {
    pen.imageSmoothingQuality = "high";
    pen.drawImage(image, 0, 0, width, height);
  });
}

export function show({ width, height, pixels }: Picture, canvas: HTMLCanvasElement): void {
  const bytes = Uint8ClampedArray.from(pixels, (value, at) => (at % 4 === 3 ? 255 : value * 255));
  Object.assign(canvas, { width, height });
  canvas.getContext("2d")?.putImageData(new ImageData(bytes, width, height), 0, 0);
}

/** The mean squared difference over all pixels and colours. */
export function loss(a: Picture, b: Picture): number {
  const add = (sum: number, value: number, at: number): number =>
    at % 4 === 3 ? sum : sum + (value - (b.pixels[at] as number)) ** 2;
  return a.pixels.reduce(add, 0) / (3 * a.width * a.height);
}
