fn main() -> std::process::ExitCode {
    dago::cli::dago()
}
