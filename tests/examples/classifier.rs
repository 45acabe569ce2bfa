use tempfile::TempDir;

use super::*;

fn folder_with(files: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for path in files.split_whitespace().map(|name| folder.path().join(name)) {
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, "")).unwrap();
    }
    folder
}

const CATS: &str = "cat/1.png cat/2.JPG cat/old/3.png cat/old/4.png cat/old/older/5.png";

#[test]
fn images_are_found_at_any_depth_and_other_files_are_counted() {
    let others = "dog/6.heic stray.png dog/._1.png .git/1.png __MACOSX/dog/1.png";
    let folder = folder_with(&format!("{CATS} {} {others}", CATS.replace("cat", "dog")));
    let Images { classes, training, held_out, skipped } = find_images(folder.path()).unwrap();
    let path = |name| folder.path().join(name);
    assert_eq!((classes, training.len()), (vec!["cat".into(), "dog".into()], 8));
    assert_eq!(held_out, [(path("cat/old/older/5.png"), 0), (path("dog/old/older/5.png"), 1)]);
    assert_eq!(skipped, ["stray.png", "dog/6.heic"].map(path));
}

#[test]
fn each_of_two_classes_needs_five_images() {
    for (dogs, cause) in
        [("", "two or more classes"), ("dog/1.png dog/2.png dog/3.png dog/4.png dog/5.gif", "dog: a class needs five")]
    {
        let message = find_images(folder_with(&format!("{CATS} {dogs}")).path()).err().unwrap().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
