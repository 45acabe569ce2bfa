//! CVAT for images 1.1: one XML file for a job, a task or a project.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use roxmltree::{Document, Node, ParsingOptions};

use super::figure::Figure;
use super::shapes::{Drawing, Shape, class_named};
use crate::labels::folder::Split;
use crate::labels::json::Image;
use crate::labels::listing::Listing;
use crate::labels::scalar::{Id, Number};
use crate::mask::Patch;
use crate::{Error, Result, file};

const MAX_FILE_BYTES: u64 = 2 << 30;
const MAX_NODES: u32 = 50_000_000;
const MAX_DEPTH: usize = 32;
/// The parser compares each of a tag's attributes with all the others.
const MAX_ATTRIBUTES: usize = 256;

/// The splits that a file has photos of. A subset that is named for none is trained on.
pub(in crate::labels) fn splits(path: &Path) -> Result<BTreeSet<Split>> {
    with_root(path, |root| Ok(tagged(root, "image").map(split_of).collect()))
}

pub(in crate::labels) fn list(path: &Path, split: Split) -> Result<Listing> {
    with_root(path, |root| {
        // Someone who turns a box fits it to the object.
        let boxes = tagged(root, "image").flat_map(|image| tagged(image, "box"));
        let turned = boxes.filter(|node| number(*node, "rotation").is_ok_and(|degrees| degrees != 0.0));
        let outlined_by_boxes: HashSet<_> = turned.map(label).collect();
        let images = tagged(root, "image").filter(|image| split_of(*image) == split);
        let drawings = images.map(|image| drawing(image, &outlined_by_boxes)).collect::<Result<_, _>>()?;
        Ok(Listing::from_drawings(path, drawings, Vec::new()))
    })
}

fn with_root<T>(path: &Path, read: impl FnOnce(Node) -> Result<T, String>) -> Result<T> {
    let bytes = file::read(path, MAX_FILE_BYTES)?;
    let text = file::text(path, &bytes)?;
    let document = parse(text.trim_start());
    let read = document.and_then(|document| read(document.root_element()));
    read.map_err(|cause| Error::Annotations { path: path.into(), cause })
}

fn parse(text: &str) -> Result<Document<'_>, String> {
    if text.split('<').any(|tag| tag.matches('=').count() > MAX_ATTRIBUTES && attributes_in(tag) > MAX_ATTRIBUTES) {
        return Err(format!("a tag is past the limit of {MAX_ATTRIBUTES} attributes"));
    }
    let options = ParsingOptions { nodes_limit: MAX_NODES, ..ParsingOptions::default() };
    let document = Document::parse_with_options(text, options).map_err(|cause| match cause {
        roxmltree::Error::DtdDetected => "it has a DOCTYPE, which CVAT does not write; remove it".into(),
        roxmltree::Error::NodesLimitReached => format!("it is past the limit of {MAX_NODES} XML nodes"),
        cause => format!("not well-formed XML: {cause}"),
    })?;
    let root = document.root_element();
    if root.descendants().any(|node| node.ancestors().nth(MAX_DEPTH).is_some()) {
        Err(format!("its tags are nested past the limit of {MAX_DEPTH}"))
    } else if !root.has_tag_name("annotations") {
        Err(format!("it starts with <{}>, and CVAT's XML with <annotations>", root.tag_name().name()))
    } else if tagged(root, "track").next().is_some() {
        Err("it has tracks, as `CVAT for video` has; export `CVAT for images`".into())
    } else {
        Ok(document)
    }
}

/// Counts the signs outside quotes, up to the tag's end.
fn attributes_in(tag: &str) -> usize {
    let mut quote = None;
    let outside = tag.chars().filter(|&c| {
        match quote {
            None if c == '"' || c == '\'' => quote = Some(c),
            Some(open) if open == c => quote = None,
            _ => {}
        }
        quote.is_none()
    });
    outside.take_while(|&c| c != '>').filter(|&c| c == '=').count()
}

fn tagged<'a, 'b>(parent: Node<'a, 'b>, tag: &'static str) -> impl Iterator<Item = Node<'a, 'b>> {
    parent.children().filter(move |node| node.has_tag_name(tag))
}

fn split_of(image: Node) -> Split {
    image.attribute("subset").and_then(|subset| Split::of(Path::new(subset))).unwrap_or(Split::Train)
}

fn label<'a>(shape: Node<'a, '_>) -> &'a str {
    shape.attribute("label").unwrap_or_default().trim()
}

fn drawing(image: Node, outlined_by_boxes: &HashSet<&str>) -> Result<Drawing, String> {
    let name = image.attribute("name").filter(|name| !name.is_empty()).ok_or("an <image> has no name")?;
    // A project's export has a folder of photos for each subset.
    let subset = image.attribute("subset").filter(|subset| !subset.is_empty());
    let name = subset.map_or_else(|| name.to_owned(), |subset| format!("{subset}/{name}"));
    let side = |key| image.has_attribute(key).then(|| number(image, key).map(Number)).transpose();
    let side = |key| side(key).map_err(|cause| format!("{name}: {cause}"));
    let size = [side("width")?, side("height")?];
    let drawn = image.children().filter(|node| node.is_element() && !node.has_tag_name("tag"));
    let shape = |(place, node): (usize, Node)| Shape {
        title: format!("number {place}"),
        class: class_named(label(node)),
        group: node
            .attribute("group_id")
            .map(str::trim)
            .filter(|id| !["", "0"].contains(id))
            .map(|id| Id::Text(id.into())),
        figure: figure(node, outlined_by_boxes.contains(label(node))).unwrap_or_else(Figure::Faulty),
    };
    let shapes = (1..).zip(drawn).map(shape).collect();
    Ok(Drawing { photo: Image::named(name.clone(), size).into(), file: name, shapes })
}

fn figure(node: Node, box_is_outline: bool) -> Result<Figure, String> {
    let pair = |x, y| Ok::<_, String>([number(node, x)?, number(node, y)?]);
    let turn = || if node.has_attribute("rotation") { number(node, "rotation").map(f64::to_radians) } else { Ok(0.0) };
    Ok(match node.tag_name().name() {
        _ if node.attribute("outside") == Some("1") => Figure::Skipped("it is marked as outside the photo".into()),
        "polygon" => Figure::Polygon(points(node)?),
        "polyline" => Figure::line(points(node)?),
        "ellipse" => Figure::ellipse(pair("cx", "cy")?, pair("rx", "ry")?, turn()?),
        "box" if box_is_outline => {
            let ([x1, y1], [x2, y2]) = (pair("xtl", "ytl")?, pair("xbr", "ybr")?);
            Figure::rectangle([x1, y1, x2, y2], turn()?)
        }
        "box" => Figure::Box,
        "mask" => {
            let counts = text(node, "rle")?.split(',').map(|count| count.trim().parse()).collect::<Result<_, _>>();
            let counts: Vec<u32> = counts.map_err(|_| "its rle is not a list of whole numbers")?;
            let [width, height] = pair("width", "height")?;
            // Early versions wrote both sides one pixel short.
            let is_short = counts.iter().copied().map(f64::from).sum::<f64>() == (width + 1.0) * (height + 1.0);
            let size = [width, height].map(|side| (side + f64::from(is_short)) as usize);
            Figure::Painted(Patch::new(pair("left", "top")?, size, counts)?)
        }
        kind => Figure::without_area(kind),
    })
}

fn text<'a>(node: Node<'a, '_>, key: &str) -> Result<&'a str, String> {
    node.attribute(key).ok_or_else(|| format!("it has no {key}"))
}

fn number(node: Node, key: &str) -> Result<f64, String> {
    Number::read(text(node, key)?).map_err(|cause| format!("its {key} {cause}"))
}

fn points(node: Node) -> Result<Vec<f64>, String> {
    let mut polygon = Vec::new();
    for point in text(node, "points")?.split(';').filter(|point| !point.trim().is_empty()) {
        let (x, y) = point.split_once(',').ok_or_else(|| format!("its point {point:?} is not x,y"))?;
        polygon.extend([Number::read(x)?, Number::read(y)?]);
    }
    Ok(polygon)
}
