//! Checks ssh_config's keywords on a machine without `ssh`, so that a mistyped one is an error.

use super::resolved::SshConfigLine;
use crate::protocol::Fault;
use crate::text::closest_match;
use crate::transport::ssh::faults::bad_config;
use crate::transport::ssh::pattern;

const KEYWORDS: &str = "addkeystoagent addressfamily batchmode bindaddress bindinterface
    canonicaldomains canonicalizefallbacklocal canonicalizehostname canonicalizemaxdots
    canonicalizepermittedcnames casignaturealgorithms certificatefile
    challengeresponseauthentication channeltimeout checkhostip ciphers clearallforwardings
    compression connectionattempts connecttimeout controlmaster controlpath controlpersist
    dynamicforward enableescapecommandline enablesshkeysign escapechar exitonforwardfailure
    fingerprinthash forkafterauthentication forwardagent forwardx11 forwardx11timeout
    forwardx11trusted gatewayports globalknownhostsfile gssapiauthentication
    gssapidelegatecredentials gssapikexalgorithms gssapikeyexchange gssapitrustdns hashknownhosts
    hostbasedacceptedalgorithms hostbasedauthentication hostkeyalgorithms hostkeyalias hostname
    identitiesonly identityagent identityfile ignoreunknown ipqos kbdinteractiveauthentication
    kbdinteractivedevices kexalgorithms knownhostscommand localcommand localforward loglevel
    logverbose macs nohostauthenticationforlocalhost numberofpasswordprompts
    obscurekeystroketiming passwordauthentication permitlocalcommand permitremoteopen
    pkcs11provider port preferredauthentications protocol proxycommand proxyjump proxyusefdpass
    pubkeyacceptedalgorithms pubkeyacceptedkeytypes pubkeyauthentication refuseconnection
    rekeylimit remotecommand remoteforward requesttty requiredrsasize revokedhostkeys
    securitykeyprovider sendenv serveralivecountmax serveraliveinterval sessiontype setenv
    stdinnull streamlocalbindmask streamlocalbindunlink stricthostkeychecking syslogfacility tag
    tcpkeepalive tunnel tunneldevice updatehostkeys usekeychain user userknownhostsfile useroaming
    verifyhostkeydns versionaddendum visualhostkey warnweakcrypto xauthlocation";

pub fn check(lines: &[SshConfigLine]) -> Result<(), Fault> {
    let ignored = lines.iter().find(|line| line.key == "ignoreunknown");
    let ignored = ignored.map_or("", SshConfigLine::value).to_lowercase();
    for SshConfigLine { key, args } in lines {
        if pattern::list_matches(ignored.split(','), key) {
            continue;
        }
        if !KEYWORDS.split_whitespace().any(|known| known == key) {
            let fault = bad_config(format!("ssh_config has an unknown option {key:?}"));
            return Err(fault.hint(match closest_match(key, KEYWORDS.split_whitespace()) {
                Some(near) => format!("did you mean {near:?}?"),
                None => "remove it, or name it in IgnoreUnknown".into(),
            }));
        }
        if args.is_empty() {
            return Err(bad_config(format!("in ssh_config, {key} has no value")));
        }
    }
    Ok(())
}
