// The Markdown that models write, as nodes. HTML in it stays text, and it loads no image.

const SPANS = [
  // Brackets keep their backslash, since models write LaTeX.
  [/\\([\\`*_~|])/g, ([, mark]) => mark],
  [/(`+)(?!`)(.+?)(?<!`)\1(?!`)/g, ([, , code]) => element("code", {}, code)],
  [/\*\*(?=\S)(.+?\**)(?<=\S)\*\*/g, ([, text]) => element("strong", {}, ...spans(text))],
  [/(?<![\w*])([*_])(?![\s*_])(.+?)(?<![\s*_])\1(?![\w*])/g, ([, , text]) => element("em", {}, ...spans(text))],
  [/~~(.+?)~~/g, ([, text]) => element("del", {}, ...spans(text))],
  [
    /!?\[([^[\]\n]+)\]\((https?:\/\/[^\s()]+)\)/g,
    ([, text, href]) => element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, ...spans(text)),
  ],
];
// Past these, patterns would take long or nest without end, so the text is shown as it is.
const LONGEST_MARKED_LINE = 4000;
const DEEPEST = 12;

function spans(text) {
  const nodes = [];
  let at = 0;
  const search = ([pattern, build]) => ((pattern.lastIndex = at), { match: pattern.exec(text), pattern, build });
  for (let found = text.length > LONGEST_MARKED_LINE ? [] : SPANS.map(search); ; ) {
    // A pattern is run again only once its match has been passed.
    found = found.map((one) => (one.match?.index < at ? search([one.pattern, one.build]) : one)).filter(({ match }) => match);
    if (!found.length) return [...nodes, text.slice(at)];
    const { match, build } = found.reduce((first, other) => (other.match.index < first.match.index ? other : first));
    nodes.push(text.slice(at, match.index), build(match));
    at = match.index + match[0].length;
  }
}

const FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^(#{1,6}) +(.*)$/;
const RULE = /^ {0,3}(?:-{3,}|\*{3,}|_{3,}) *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;

const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, spaces) => line.slice(Math.min(spaces, indentOf(line)));

// Removes and returns the first lines, as long as they pass.
function takeWhile(lines, passes) {
  const end = lines.findIndex((line, index) => !passes(line, index));
  return lines.splice(0, end < 0 ? lines.length : end);
}

function codeBlock(lines) {
  const [, indent, fence, language] = FENCE.exec(lines.shift());
  const closes = (line) => line.trim().startsWith(fence) && !line.trim().replaceAll(fence[0], "");
  const code = takeWhile(lines, (line) => !closes(line)).map((line) => dedent(line, indent.length));
  lines.shift();
  return element("pre", { "data-language": language.trim(), tabindex: 0 }, element("code", {}, code.join("\n")));
}

function list(lines, depth) {
  const [, indent, start] = ITEM.exec(lines[0]);
  const node = start ? element("ol", { start }) : element("ul", {});
  for (let item; (item = ITEM.exec(lines[0] ?? "")) && !item[2] === !start; ) {
    const first = lines.shift().slice(item[0].length);
    // Models do not always indent the code in an item.
    let isInCode = FENCE.test(first);
    const rest = takeWhile(lines, (line) => {
      const belongs = isInCode || !line.trim() || indentOf(line) > indent.length + 1;
      if (FENCE.test(line)) isInCode = !isInCode;
      return belongs;
    });
    node.append(element("li", {}, ...blocks([first, ...rest.map((line) => dedent(line, item[0].length))], depth + 1)));
  }
  return node;
}

function table(lines) {
  const row = (tag, line) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, ...cells.map((cell) => element(tag, {}, ...spans(cell.trim()))));
  };
  const [head, , ...body] = takeWhile(lines, (line) => line.includes("|"));
  return element("table", {}, row("th", head), ...body.map((line) => row("td", line)));
}

function block(lines, depth) {
  const startsTable = (at) => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
  if (depth > DEEPEST) return element("p", {}, lines.splice(0).join("\n"));
  if (FENCE.test(lines[0])) return codeBlock(lines);
  if (startsTable(0)) return table(lines);
  if (ITEM.test(lines[0])) return list(lines, depth);
  if (QUOTE.test(lines[0])) {
    const quoted = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
    return element("blockquote", {}, ...blocks(quoted, depth + 1));
  }
  const first = lines.shift();
  const [, level, title] = HEADING.exec(first) ?? [];
  if (level) return element(`h${Math.min(6, level.length + 2)}`, {}, ...spans(title));
  if (RULE.test(first)) return element("hr", {});
  const goesOn = (line, at) =>
    line.trim() && !startsTable(at) && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));
  return element("p", { dir: "auto" }, ...spans(first), ...takeWhile(lines, goesOn).flatMap((line) => ["\n", ...spans(line)]));
}

function blocks(lines, depth) {
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push(block(lines, depth));
    else lines.shift();
  }
  return nodes;
}

const markdown = (text) => blocks(text.split(/\r?\n/), 0);

