fn main() -> Result<(), dago::Error> {
    let sandbox = dago::Jail::new().memory(256 << 20).sandbox().create()?;
    sandbox.exec(["sh", "-c", "echo 6 > number"]).output()?;
    let output = sandbox.exec(["sh", "-c", "echo $(($(cat number) * 7))"]).output()?;
    print!("{}", String::from_utf8_lossy(&output.stdout));
    sandbox.remove()
}
