//go:build linux

package image

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/distribution/reference"
	"github.com/pelletier/go-toml/v2"
)

// mirrorsVariable lists mirrors as REGISTRY=MIRROR, with commas between them.
const mirrorsVariable = "SANDBOX_REGISTRY_MIRRORS"

// A mirrorRule is a [[registry]] table of Podman's registries.conf. Docker's mirrors are put in the same form.
type mirrorRule struct {
	// Prefix is the start of the names that the rule is for, and Location what takes its place.
	Prefix, Location string
	Blocked          bool
	DigestsOnly      bool `toml:"mirror-by-digest-only"`
	Mirror           []mirror
}

// A mirror is tried before the registry.
type mirror struct {
	Location string
	// Serves is "digest-only" or "tag-only" for a mirror that is not for every reference.
	Serves string `toml:"pull-from-mirror"`
}

// A mirrorsError says that the machine's own configuration stops a pull.
type mirrorsError struct{ error }

// endpointsFor returns where to pull name from: the mirrors that this machine is configured with, and last the
// registry.
func endpointsFor(ctx context.Context, name reference.Named) ([]*endpoint, error) {
	names, err := mirroredNames(name)
	if err != nil {
		return nil, mirrorsError{err}
	}
	var endpoints []*endpoint
	for _, name := range names {
		endpoints = append(endpoints, newEndpoint(ctx, name))
	}
	return endpoints, nil
}

// mirroredNames applies the first of the machine's configurations that has a rule for name.
func mirroredNames(name reference.Named) ([]reference.Named, error) {
	for _, read := range []func() ([]mirrorRule, error){rulesFromVariable, rulesOfPodman, rulesOfDocker} {
		rules, err := read()
		if err != nil {
			return nil, err
		}
		var best mirrorRule
		for _, rule := range rules {
			if matched := rule.match(name); matched != "" && len(rule.Prefix) >= len(best.Prefix) {
				best = rule
			}
		}
		if best.Prefix != "" {
			return best.apply(name)
		}
	}
	return []reference.Named{name}, nil
}

// match returns the start of name that the rule is for, or "" if the rule is for other names.
func (r mirrorRule) match(name reference.Named) string {
	if suffix, isWildcard := strings.CutPrefix(r.Prefix, "*"); isWildcard {
		if strings.HasSuffix(reference.Domain(name), suffix) {
			return reference.Domain(name)
		}
		return ""
	}
	if strings.HasPrefix(name.Name()+"/", r.Prefix+"/") {
		return r.Prefix
	}
	return ""
}

// apply returns what name is called at each mirror that serves it, and last at the registry.
func (r mirrorRule) apply(name reference.Named) (names []reference.Named, _ error) {
	if r.Blocked {
		return nil, fmt.Errorf("this machine's registries.conf blocks %s", r.Prefix)
	}
	_, hasDigest := name.(reference.Digested)
	var locations []string
	for _, m := range r.Mirror {
		digestsOnly := r.DigestsOnly || m.Serves == "digest-only"
		if hasDigest && m.Serves != "tag-only" || !hasDigest && !digestsOnly {
			locations = append(locations, m.Location)
		}
	}
	for _, location := range locations {
		if renamed, err := r.rename(name, location); err == nil { // a mirror that only its own tool can name is passed over
			names = append(names, renamed)
		}
	}
	own, err := r.rename(name, cmp.Or(r.Location, r.match(name)))
	return append(names, own), err
}

// rename returns what name is called at location.
func (r mirrorRule) rename(name reference.Named, location string) (reference.Named, error) {
	renamed, err := reference.ParseDockerRef(location + strings.TrimPrefix(name.String(), r.match(name)))
	// A first element that is no host's name would be taken for a user of the default registry.
	if host, _, _ := strings.Cut(location, "/"); err != nil || host != reference.Domain(renamed) {
		return nil, fmt.Errorf("the location that is configured for %s is not HOST[/PATH]", r.Prefix)
	}
	return renamed, nil
}

// mirrorAt returns the mirror at a URL, or at a location that has no scheme.
func mirrorAt(address string) mirror {
	if _, rest, hasScheme := strings.Cut(address, "://"); hasScheme {
		address = rest
	}
	address = address[strings.LastIndex(address, "@")+1:] // a mirror's login is found like any other
	return mirror{Location: strings.TrimRight(strings.TrimSpace(address), "/")}
}

// rulesFromVariable reads mirrorsVariable.
func rulesFromVariable() (rules []mirrorRule, _ error) {
	for entry := range strings.FieldsSeq(strings.ReplaceAll(os.Getenv(mirrorsVariable), ",", " ")) {
		prefix, address, ok := strings.Cut(entry, "=")
		if !ok {
			return nil, fmt.Errorf("%s has %.80q; use REGISTRY=MIRROR", mirrorsVariable, entry)
		}
		i := slices.IndexFunc(rules, func(r mirrorRule) bool { return r.Prefix == prefix })
		if i < 0 {
			i = len(rules)
			rules = append(rules, mirrorRule{Prefix: prefix})
		}
		rules[i].Mirror = append(rules[i].Mirror, mirrorAt(address))
		if _, err := reference.ParseNamed(mirrorAt(address).Location + "/name/image"); err != nil {
			return nil, fmt.Errorf("%s: a mirror of %.80q is not HOST[/PATH]", mirrorsVariable, prefix)
		}
	}
	return rules, nil
}

// rulesOfPodman reads registries.conf and the files in registries.conf.d. A user's own hides the system's.
func rulesOfPodman() (rules []mirrorRule, _ error) {
	for _, path := range registriesFiles() {
		var file struct{ Registry []mirrorRule }
		if err := readConfig(path, toml.Unmarshal, &file); err != nil {
			return nil, fmt.Errorf("read mirrors from %s: %w", path, err)
		}
		for _, rule := range file.Registry {
			rule.Prefix = cmp.Or(rule.Prefix, rule.Location)
			rules = append(rules, rule)
		}
	}
	return rules, nil
}

// registriesFiles returns the files of rulesOfPodman. A later one's rule replaces an earlier one's.
func registriesFiles() []string {
	const system = "/etc/containers/registries.conf"
	withParts := func(main string) []string {
		parts, _ := filepath.Glob(main + ".d/*.conf") // there may be none
		return append([]string{main}, parts...)
	}
	if named := os.Getenv("CONTAINERS_REGISTRIES_CONF"); named != "" {
		return []string{named}
	}
	own := below(userConfigDir(), "containers/registries.conf")
	if own == "" {
		return withParts(system)
	}
	if _, err := os.Stat(own); err == nil {
		return withParts(own)
	}
	return append(withParts(system), withParts(own)...)
}

// rulesOfDocker reads the mirrors of the default registry from Docker's daemon.json, the user's own before the
// system's.
func rulesOfDocker() ([]mirrorRule, error) {
	bare, err := reference.ParseNormalizedNamed("image")
	if err != nil {
		return nil, err
	}
	rule := mirrorRule{Prefix: reference.Domain(bare)}
	for _, path := range []string{below(userConfigDir(), "docker/daemon.json"), "/etc/docker/daemon.json"} {
		var file struct {
			Mirrors []string `json:"registry-mirrors"`
		}
		_ = readConfig(path, json.Unmarshal, &file) // the file may be for root alone, and says only where else to look
		for _, address := range file.Mirrors {
			rule.Mirror = append(rule.Mirror, mirrorAt(address))
		}
	}
	return []mirrorRule{rule}, nil
}
