fn main() {
    codex_fleet::cli::main()
}
