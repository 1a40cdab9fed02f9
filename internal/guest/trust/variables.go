//go:build linux

package trust

import (
	"bytes"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/sandbox/sandbox/internal/proto/cabundle"
)

// Each of these variables names a bundle that replaces a program's roots.
var (
	// ownRootsVariables are for programs that bring roots of their own, and never read the system's.
	ownRootsVariables = []string{
		"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "AWS_CA_BUNDLE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
		"NIX_SSL_CERT_FILE", "DENO_CERT",
		"NPM_CONFIG_CAFILE", // a cafile in an npmrc would shut out what Node adds
	}
	// systemRootsVariables are for programs that read the system's bundle unless the variable is set.
	systemRootsVariables = []string{"CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO"}
)

const (
	nodeVariable = "NODE_EXTRA_CA_CERTS"
	// javaVariable makes Java print a line at each start, so it is a last resort.
	javaVariable = "JAVA_TOOL_OPTIONS"
	aptVariable  = "APT_CONFIG"
)

// writeVariables returns the variables to set, and writes the files in opts.Dir that they lead to. systemBundle is the
// path of a system's bundle that has the authority, or empty. The roots that opts.Env names already are added to all.
func writeVariables(opts Options, systemBundle string, javaTrusts bool) (map[string]string, error) {
	roots := cabundle.System()
	if len(roots) == 0 {
		roots = opts.Roots
	}
	if !bytes.Contains(roots, opts.Authority.PEM()) {
		roots = slices.Concat(roots, opts.Authority.PEM())
	}
	ownBundle := opts.Dir + "/roots.pem"
	variables := map[string]string{nodeVariable: opts.Dir + "/extra.pem"}
	bundleVariables := slices.Concat(ownRootsVariables, systemRootsVariables)
	needsOwnBundle := systemBundle == ""
	for _, name := range bundleVariables {
		given := opts.Env[name]
		if given == "" || given == systemBundle {
			continue
		}
		needsOwnBundle = true
		if more := cabundle.Read(given); !bytes.Contains(roots, more) {
			roots = slices.Concat(roots, more)
		}
	}
	for _, name := range bundleVariables {
		if needsOwnBundle {
			variables[name] = ownBundle
		} else if slices.Contains(ownRootsVariables, name) {
			variables[name] = systemBundle // so that the roots that the guest adds there count too
		}
	}
	files := map[string][]byte{
		"roots.pem": roots,
		"roots.jks": cabundle.KeyStore(roots), // also for a Java that is unpacked later
		"extra.pem": cabundle.Read(opts.Env[nodeVariable]),
		// A container cannot include the guest's own configuration.
		"container-apt.conf": aptConfig(ownBundle, ""),
	}
	if !bytes.Contains(files["extra.pem"], opts.Authority.PEM()) {
		files["extra.pem"] = append(files["extra.pem"], opts.Authority.PEM()...)
	}
	if !javaTrusts {
		option := "-Djavax.net.ssl.trustStore=" + opts.Dir + "/roots.jks "
		variables[javaVariable] = strings.TrimSpace(option + opts.Env[javaVariable])
	}
	if needsOwnBundle {
		variables[aptVariable] = opts.Dir + "/apt.conf"
		files["apt.conf"] = aptConfig(ownBundle, opts.Env[aptVariable])
	}

	if err := os.MkdirAll(opts.Dir, 0o755); err != nil {
		return nil, err
	}
	for name, contents := range files {
		if err := os.WriteFile(opts.Dir+"/"+name, contents, 0o644); err != nil {
			return nil, err
		}
	}
	return variables, nil
}

// ContainerVariables returns the variables for a container in the guest, which sees dir and none of the guest's other
// stores. dir is [Options.Dir]. There are none until [Install] has run.
func ContainerVariables(dir string) map[string]string {
	bundle := dir + "/roots.pem"
	if _, err := os.Stat(bundle); err != nil {
		return nil
	}
	variables := map[string]string{nodeVariable: dir + "/extra.pem", aptVariable: dir + "/container-apt.conf"}
	for _, name := range slices.Concat(ownRootsVariables, systemRootsVariables) {
		variables[name] = bundle
	}
	return variables
}

// aptConfig returns a configuration of apt that trusts bundle, and includes the file given, if that is not empty.
func aptConfig(bundle, given string) []byte {
	config := `Acquire::https::CaInfo "` + bundle + `";` + "\n"
	if given != "" {
		config += "#include " + strconv.Quote(given) + ";\n"
	}
	return []byte(config)
}
