use cached_runtime::key;

fn main() {
    let _ = key!("product:{id}");
    let _ = key!("product:<id>", 1);
    let _ = key!("product:<id>");
}
