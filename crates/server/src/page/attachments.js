// The images that go with the next message. The server judges what they are, and names what it cannot take.

const dataUrlOf = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });

class Attachments {
  #images = [];

  constructor() {
    const take = (event, transfer) => {
      // Office programs copy text together with a picture of it.
      const isText = event.type === "paste" && transfer.types.includes("text/rtf");
      if (!transfer.files.length || isText) return;
      event.preventDefault();
      this.#add([...transfer.files]);
    };
    byId("draft").onpaste = (event) => take(event, event.clipboardData);
    byId("chat").ondrop = (event) => take(event, event.dataTransfer);
    byId("chat").ondragover = (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
  }

  async #add(files) {
    const read = await Promise.allSettled(files.map(async (file) => ({ name: file.name, url: await dataUrlOf(file) })));
    this.set([...this.#images, ...read.flatMap(({ value }) => value ?? [])]);
    for (const [index, { reason }] of read.entries()) {
      if (reason) byId("attachments").append(element("p", { class: "error" }, `Cannot read ${files[index].name}.`));
    }
  }

  get all() {
    return this.#images;
  }

  set(images) {
    this.#images = images;
    const thumbnail = (image) => {
      const button = element("button", { type: "button", title: "Remove", "aria-label": `Remove ${image.name}` }, picture(image));
      button.onclick = () => this.set(images.filter((other) => other !== image));
      return button;
    };
    byId("attachments").replaceChildren(...images.map(thumbnail));
  }
}

const picture = ({ name, url }) => element("img", { src: url, alt: name });

