package egress

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/idna"
)

// A rule is one parsed entry of [Policy.Allow], [Policy.Deny] or [Secret.For].
type rule struct {
	host string
	// below makes the rule cover the names below host, and not host itself.
	below   bool
	ports   []portRange
	methods []string
	// path is empty for any path. If tree is set, path ends in a slash and is a prefix.
	path string
	tree bool
	// isLink marks the rule of a [Link], which leads to no host of that name.
	isLink bool
}

type portRange struct{ first, last int }

var (
	securePort = []portRange{{443, 443}}
	webPorts   = []portRange{{80, 80}, {443, 443}}
	allPorts   = []portRange{{1, 65535}}
)

var (
	idnaProfile = idna.New(idna.MapForLookup(), idna.StrictDomainName(false), idna.CheckHyphens(false), idna.BidiRule())
	hostPattern = regexp.MustCompile(`^([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}$`)
	// numericEnd matches names that resolvers take for addresses, such as 0x7f.1.
	numericEnd    = regexp.MustCompile(`(^|\.)(\d+|0x[0-9a-f]*)$`)
	methodPattern = regexp.MustCompile(`^[A-Z][A-Z-]*$`)

	errAddress = errors.New("the host is an address, and only names can be reached; name the address with a route")
)

const (
	maxName      = 253
	maxRuleBytes = 4 << 10
)

// normalize returns a host name in the form in which names are compared: lower-case ASCII with no final dot. It
// refuses addresses.
func normalize(host string) (string, error) {
	if len(host) > 4*maxName {
		return "", errors.New("the host is too long for a name")
	}
	ascii, err := idnaProfile.ToASCII(host)
	ascii = strings.TrimSuffix(ascii, ".")
	switch {
	case strings.Contains(host, ":"), numericEnd.MatchString(ascii):
		return "", errAddress
	case err != nil, len(ascii) > maxName, !hostPattern.MatchString(ascii):
		return "", errors.New("the host is not a host name")
	}
	return ascii, nil
}

func parseRule(text string, defaultPorts []portRange) (rule, error) {
	r := rule{ports: defaultPorts}
	if err := r.parse(text); err != nil {
		return r, fmt.Errorf("rule %.200q: %w", text, err)
	}
	return r, nil
}

// parse fills r from [METHOD,... ]HOST[:PORT,...][/PATH].
func (r *rule) parse(text string) (err error) {
	if len(text) > maxRuleBytes {
		return fmt.Errorf("the rule is longer than %d bytes", maxRuleBytes)
	}
	fields := strings.Fields(text)
	if len(fields) == 2 {
		r.methods = strings.Split(strings.ToUpper(fields[0]), ",")
		fields = fields[1:]
	}
	switch {
	case len(fields) != 1, slices.ContainsFunc(r.methods, func(m string) bool { return !methodPattern.MatchString(m) }):
		return errors.New("write [METHOD ]HOST[:PORT][/PATH]")
	case strings.Contains(fields[0], "://"):
		return errors.New("leave out the scheme")
	}
	authority, path, hasPath := strings.Cut(fields[0], "/")
	if hasPath {
		if err := r.parsePath("/" + path); err != nil {
			return err
		}
	}
	if strings.HasPrefix(authority, "[") || strings.Count(authority, ":") > 1 {
		return errAddress
	}
	host, ports, hasPorts := strings.Cut(authority, ":")
	if hasPorts {
		if r.ports, err = parsePorts(ports); err != nil {
			return err
		}
	}
	host, r.below = strings.CutPrefix(host, "*.")
	if strings.Contains(host, "*") {
		return errors.New(`"*" can only begin a host, as in *.example.com; to allow every host, set AllowAll`)
	}
	r.host, err = normalize(host)
	return err
}

// parsePath sets r.path and r.tree.
func (r *rule) parsePath(text string) error {
	r.tree = strings.HasSuffix(text, "/*")
	if r.tree {
		text = strings.TrimSuffix(text, "*")
	}
	if strings.ContainsAny(text, "*?#") {
		return errors.New(`a path has no query, and "*" can only end it, after a slash`)
	}
	r.path = unescapeExceptSlashes(text)
	if decoded, err := url.PathUnescape(text); err != nil || isAmbiguousPath(decoded) {
		return errors.New("no request with such a path is let through")
	}
	return nil
}

var encodedSlash = strings.NewReplacer("%2f", "%252F", "%2F", "%252F")

// unescapeExceptSlashes decodes all of a path but "%2F", which to many servers is not a separator.
func unescapeExceptSlashes(escaped string) string {
	path, _ := url.PathUnescape(encodedSlash.Replace(escaped)) // what cannot be decoded is refused elsewhere
	return path
}

// parsePorts parses "*", or a list of ports and ranges.
func parsePorts(text string) (ports []portRange, _ error) {
	if text == "*" {
		return allPorts, nil
	}
	for item := range strings.SplitSeq(text, ",") {
		from, to, isRange := strings.Cut(item, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.ParseUint(from, 10, 16)
		last, lastErr := strconv.ParseUint(to, 10, 16)
		if firstErr != nil || lastErr != nil || first == 0 || last < first {
			return nil, fmt.Errorf("%q is not a port or a range of ports", item)
		}
		ports = append(ports, portRange{int(first), int(last)})
	}
	return ports, nil
}

func isBelow(host, domain string) bool {
	above, ok := strings.CutSuffix(host, domain)
	return ok && strings.HasSuffix(above, ".")
}

// covers reports whether r names an endpoint's host and port.
func (r rule) covers(to endpoint) bool {
	named := to.host == r.host
	if r.below {
		named = isBelow(to.host, r.host)
	}
	hasPort := func(p portRange) bool { return p.first <= to.port && to.port <= p.last }
	return named && slices.ContainsFunc(r.ports, hasPort)
}

func (r rule) hasMethodOrPath() bool { return r.methods != nil || r.path != "" }

// matches reports whether req has exactly the method and path of r. It is for rules that allow.
func (r rule) matches(req *http.Request) bool {
	path := unescapeExceptSlashes(req.URL.EscapedPath())
	hasMethod := r.methods == nil || slices.Contains(r.methods, req.Method) && gitServices[req.Method] == ""
	return hasMethod && r.matchesPath(r.path, path) || r.matchesGit(req, path, false)
}

// matchesLoosely is like matches, but also accepts what a server might treat as the same request. It is for
// rules that deny.
func (r rule) matchesLoosely(req *http.Request) bool {
	if r.matchesGit(req, req.URL.Path, true) {
		return true
	}
	pattern := strings.ToLower(strings.ReplaceAll(r.path, "%2F", "/"))
	path := strings.ToLower(req.URL.Path)
	if !r.tree && pattern != "" {
		pattern = strings.TrimSuffix(pattern, "/") + "/"
		path = strings.TrimSuffix(path, "/") + "/"
	}
	return (r.methods == nil || slices.Contains(r.methods, strings.ToUpper(req.Method))) && r.matchesPath(pattern, path)
}

func (r rule) matchesPath(pattern, path string) bool {
	return pattern == "" || path == pattern || r.tree && strings.HasPrefix(path+"/", pattern)
}

// isAmbiguousRequest reports whether a server might read another method or path than a rule does.
func isAmbiguousRequest(req *http.Request) bool {
	for _, name := range []string{
		"X-Http-Method-Override", "X-Http-Method", "X-Method-Override", "X-Original-Url", "X-Rewrite-Url",
	} {
		if req.Header[name] != nil {
			return true
		}
	}
	return isAmbiguousPath(req.URL.Path)
}

// isAmbiguousPath reports whether servers differ in how they read a path that has been unescaped.
func isAmbiguousPath(decoded string) bool {
	return !strings.HasPrefix(decoded, "/") || strings.ContainsAny(decoded, "\\;%#\x00") ||
		strings.Contains(decoded, "//") ||
		strings.Contains(decoded+"/", "/./") || strings.Contains(decoded+"/", "/../")
}
