// Runs a file from `cifar-jax export --format=onnx` on photos, as `cifar-jax predict` does.

import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

/** Gives a function from an image file to its [{name, probability}], the likeliest first. */
export async function loadClassifier(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`There is no ${url}. Export a run into this page's folder.`);
  const bytes = new Uint8Array(await response.arrayBuffer());
  const session = await ort.InferenceSession.create(bytes);
  const { class_names: names, decoding } = readMetadata(bytes);
  if (!names || !decoding) throw new Error(`${url} was not written by cifar-jax export.`);

  return async (file) => {
    const side = decoding.image_size;
    const pixels = new ort.Tensor("uint8", square(await decode(file), decoding), [1, side, side, 3]);
    const { probabilities } = await session.run({ pixels });
    const answers = names.map((name, index) => ({ name, probability: probabilities.data[index] }));
    return answers.sort((a, b) => b.probability - a.probability);
  };
}

/** The photo upright and on white, as RGBA. */
async function decode(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read.`);
  });
  const { width, height } = bitmap;
  const context = new OffscreenCanvas(width, height).getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0);
  return context.getImageData(0, 0, width, height);
}

/** RGB bytes [side, side, 3], by the rule that the model was trained with. */
function square(image, { image_size: side, fit }) {
  const sizes = [image.width, image.height];
  const spans = fit === "crop" ? sizes.map(() => Math.min(...sizes)) : sizes;
  const [width, height] = sizes.map((size) =>
    fit === "pad" ? Math.max(1, roundToEven((size * side) / Math.max(...sizes))) : side,
  );
  const { data } = resizeRows(resizeRows(image, spans[0], width), spans[1], height);
  const pixels = new Uint8Array(side * side * 3);
  const corner = ((side - height) >> 1) * side + ((side - width) >> 1);
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      const from = 4 * (y * width + x);
      pixels.set(data.subarray(from, from + 3), 3 * (corner + y * side + x));
    }
  }
  return pixels;
}

/**
 * Resizes the central `span` of each row to `length` and transposes, so two calls do both axes.
 * This is Pillow's bicubic filter. A canvas's own differs by browser, and would change the answer.
 */
function resizeRows({ data, width, height }, span, length) {
  const result = new Uint8ClampedArray(4 * length * height);
  const step = span / length;
  const reach = Math.max(step, 1);
  for (let place = 0; place < length; place++) {
    const centre = (width - span) / 2 + (place + 0.5) * step;
    const first = Math.max(Math.round(centre - 2 * reach), 0);
    const count = Math.min(Math.round(centre + 2 * reach), width) - first;
    const weights = Array.from({ length: count }, (_, i) => cubic((first + i + 0.5 - centre) / reach));
    const total = weights.reduce((a, b) => a + b);
    for (let y = 0; y < height; y++) {
      for (let colour = 0; colour < 3; colour++) {
        let sum = 0;
        for (let i = 0; i < count; i++) sum += weights[i] * data[4 * (y * width + first + i) + colour];
        result[4 * (place * height + y) + colour] = Math.round(sum / total);
      }
    }
  }
  return { data: result, width: height, height: length };
}

function cubic(distance) {
  const x = Math.abs(distance);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

function roundToEven(x) {
  return x % 1 === 0.5 ? 2 * Math.round(x / 2) : Math.round(x);
}

/** onnxruntime-web does not show a file's metadata. It is field 14 of the protobuf message. */
function readMetadata(bytes) {
  const metadata = {};
  for (const [number, entry] of fields(bytes)) {
    if (number !== 14) continue;
    const [key, value] = [...fields(entry)].map(([, text]) => new TextDecoder().decode(text));
    if (key === "class_names" || key === "decoding") metadata[key] = JSON.parse(value);
  }
  return metadata;
}

/** The [number, bytes] of each field that has a length. A model's only others are integers. */
function* fields(bytes) {
  let at = 0;
  const integer = () => {
    let value = 0;
    for (let unit = 1; ; unit *= 128) {
      value += (bytes[at] & 127) * unit;
      if (!(bytes[at++] & 128)) return value;
    }
  };
  while (at < bytes.length) {
    const [tag, length] = [integer(), integer()];
    if ((tag & 7) === 2) yield [tag >> 3, bytes.subarray(at, (at += length))];
  }
}
