//! The macro that runs one test on several kinds of host.

/// Runs each `fn(FleetBuilder)` as one test for every transport and toybox in a group: `all`, `remote`
/// (not `local`), `ssh`, `builtin` or `toys`. The group `codex` instead covers each Codex release and
/// each way of calling tools, each on a different kind of host.
///
/// The two later codex-toys releases run over SSH only, since no dialect depends on the transport, and
/// the one between only under `make toys-test`. The
/// controller is itself a toybox, so `local` is never combined with `none`. Only `ssh_builtin`
/// keeps connections between commands, as users do by default.
///
/// ```no_run
/// testbed::matrix!(all: preflight_passes);
///
/// fn preflight_passes(setup: testbed::FleetBuilder) {
///     setup.hosts(2).start().run(["preflight"]).ok();
/// }
/// ```
#[macro_export]
macro_rules! matrix {
    ($group:ident: $($test:ident),+ $(,)?) => {
        $(mod $test { $crate::matrix!(@$group $test); })+
    };
    (@all $test:ident) => {
        $crate::matrix!(@remote $test);
        $crate::matrix!(@case $test local_builtin Local Builtin);
        $crate::matrix!(@extra $test local_toys_139 Local Toys V139);
    };
    (@remote $test:ident) => {
        $crate::matrix!(@ssh $test);
        $crate::matrix!(@case $test connect_none Connect None);
        $crate::matrix!(@case $test connect_builtin Connect Builtin);
        $crate::matrix!(@extra $test connect_toys_139 Connect Toys V139);
    };
    (@ssh $test:ident) => {
        $crate::matrix!(@case $test ssh_none Ssh None);
        $crate::matrix!(@warm $test);
        $crate::matrix!(@case $test ssh_toys_139 Ssh Toys V139);
        $crate::matrix!(@extra $test ssh_toys_140_13 Ssh Toys V140_13);
        $crate::matrix!(@case $test ssh_toys_140_15 Ssh Toys V140_15);
    };
    (@builtin $test:ident) => {
        $crate::matrix!(@warm $test);
        $crate::matrix!(@case $test connect_builtin Connect Builtin);
        $crate::matrix!(@case $test local_builtin Local Builtin);
    };
    (@toys $test:ident) => {
        $crate::matrix!(@case $test ssh_toys_139 Ssh Toys V139);
        $crate::matrix!(@extra $test ssh_toys_140_13 Ssh Toys V140_13);
        $crate::matrix!(@case $test ssh_toys_140_15 Ssh Toys V140_15);
    };
    (@codex $test:ident) => {
        $crate::matrix!(@case $test default_model_builtin Ssh Builtin);
        $crate::matrix!(@case $test default_model_none Ssh None);
        #[test]
        fn direct_tools_toys_139() {
            let toybox = $crate::InstalledToybox::Toys($crate::Dialect::V139);
            super::$test($crate::FleetBuilder::new($crate::TransportKind::Ssh, toybox).direct_tools());
        }
        #[test]
        fn old_codex_builtin() {
            let setup = $crate::FleetBuilder::new($crate::TransportKind::Ssh, $crate::InstalledToybox::Builtin);
            super::$test(setup.codex($crate::OLD_CODEX));
        }
    };
    (@warm $test:ident) => {
        #[test]
        fn ssh_builtin() {
            let setup = $crate::FleetBuilder::new($crate::TransportKind::Ssh, $crate::InstalledToybox::Builtin);
            super::$test(setup.warm());
        }
    };
    (@extra $($case:tt)+) => {
        $crate::matrix!(@case #[ignore = "differs little from its neighbours: make toys-test"] $($case)+);
    };
    (@case $(#[$attribute:meta])? $test:ident $name:ident $transport:ident $toybox:ident $($dialect:ident)?) => {
        #[test]
        $(#[$attribute])?
        fn $name() {
            let toybox = $crate::InstalledToybox::$toybox$(($crate::Dialect::$dialect))?;
            super::$test($crate::FleetBuilder::new($crate::TransportKind::$transport, toybox));
        }
    };
}
