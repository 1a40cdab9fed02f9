package e2b

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
)

// Options are what a server's operator decides.
type Options struct {
	// Dir is a private directory, for one server at a time. It holds each sandbox's
	// tokens and metadata. Keep it where no guest is shown it, as inside the state directory.
	Dir string
	// Keys holds each tenant's API key, by the name of its namespace. See [NewKey].
	Keys map[string]string
	// Templates are what a client can start, by name. E2B's SDKs ask for "base" and "code-interpreter-v1". A template
	// that a client builds is one of these with another image: the one that it starts from, or else "base".
	Templates map[string]Template

	// Domain, which may have a port, is where guests' ports are served, as PORT-ID.Domain.
	// All those names must lead to this server. The default is "localhost".
	Domain string
	// Outlive is the [sandbox.Spec.Outlive] of each template that sets none, and whose engine can do that. With it, a
	// crash or a [Server.Detach] costs clients a reconnection and no process.
	Outlive time.Duration
	// PublicPorts serves guests' ports without the sandbox's traffic token, as E2B does, unless the
	// client says otherwise. If PublicPorts is false, a client has to ask for public ports.
	PublicPorts bool

	// Ceiling is what a client may ask for in addition to what its template allows.
	Ceiling Ceiling
	Limits  Limits
	// Logger gets the causes that clients are not told. The default is [slog.Default].
	Logger *slog.Logger
}

// A Template is a kind of sandbox.
type Template struct {
	// Spec has no name, volume or timeout, which are the client's. Its Egress is also the most
	// that a client may ask for. A zero Persistence is as much as the engine can keep.
	Spec sandbox.Spec
	// Pool, if it has a Min or a Max, keeps sandboxes warm. Its Spec is ignored.
	Pool sandbox.PoolConfig
}

// A Ceiling adds to what each template allows. The manager's own ceiling still holds.
type Ceiling struct {
	// Allow and AllowAll are the hosts that a client may name, as in an [egress.Policy].
	Allow    []string
	AllowAll bool
	// Images are the registries' images that a client may build a template from, as the client writes them. A final *
	// stands for any tag after "NAME:", for any image after "PREFIX/", and by itself for any image of any registry.
	Images []string
	// Memory, in bytes, and CPUs are the most that a client may ask for.
	Memory int64
	CPUs   float64
}

// Limits bound each tenant. A zero field has its default.
type Limits struct {
	// Sandboxes counts the paused ones too. The default is 100, as it is for Snapshots, Volumes and the
	// Templates that a tenant builds.
	Sandboxes, Snapshots, Volumes, Templates int
	// Timeout is the longest that a client may set. The default is 24 hours.
	Timeout time.Duration
	// Upload bounds the bytes of files in one request. The default is 1 GiB.
	Upload int64
	// Disk bounds the bytes of a tenant's saves, snapshots, volumes, templates and logs, and of what its running sandboxes
	// have written. Past that size, new sandboxes, snapshots, volumes and uploads are refused. Past twice as
	// much, a sandbox that still grows is paused, and none is resumed. The default is 100 GiB.
	Disk int64
	// Requests bounds the requests in a second, and also the requests in progress. The default is 1,000.
	// A guest's ports have as many again.
	Requests int

	_ [0]func() // so that Limits can gain fields of any type
}

var imagePattern = regexp.MustCompile(`^([^*]+|([^*]+[:/])?\*)$`)

// minKey is the length of the shortest API key that is accepted.
const minKey = 16

// NewKey returns a random API key, in the form that every SDK takes.
func NewKey() string {
	var random [20]byte
	rand.Read(random[:])
	return fmt.Sprintf("e2b_%x", random)
}

// withDefaults returns the options with each zero field set to its default.
func (o Options) withDefaults() Options {
	l := &o.Limits
	l.Sandboxes = cmp.Or(l.Sandboxes, 100)
	l.Snapshots = cmp.Or(l.Snapshots, 100)
	l.Volumes = cmp.Or(l.Volumes, 100)
	l.Templates = cmp.Or(l.Templates, 100)
	l.Timeout = cmp.Or(l.Timeout, 24*time.Hour)
	l.Upload = cmp.Or(l.Upload, 1<<30)
	l.Requests = cmp.Or(l.Requests, 1000)
	l.Disk = min(cmp.Or(l.Disk, defaultDisk), math.MaxInt64/hardDiskFactor)
	o.Domain = strings.ToLower(cmp.Or(o.Domain, "localhost"))
	o.Logger = cmp.Or(o.Logger, slog.Default())
	return o
}

// check refuses options that cannot work. The defaults must have been filled in.
func (o Options) check() error {
	l := o.Limits
	keys := slices.Sorted(maps.Values(o.Keys))
	switch {
	case o.Dir == "":
		return errors.New("no Dir")
	case len(o.Templates) == 0:
		return errors.New("no templates")
	case len(keys) == 0:
		return errors.New("no API key")
	case slices.ContainsFunc(keys, func(key string) bool { return len(key) < minKey }):
		return fmt.Errorf("an API key must have at least %d characters", minKey)
	case len(slices.Compact(keys)) < len(o.Keys):
		return errors.New("two tenants have the same API key")
	case !hostPattern.MatchString(o.Domain):
		return fmt.Errorf("the domain %q must be a host's name, with or without a port", o.Domain)
	case o.Ceiling.Memory != 0 && o.Ceiling.Memory < 16*mebibyte:
		return fmt.Errorf("the ceiling's memory is %d bytes; give it a unit, as in 4GiB", o.Ceiling.Memory)
	case min(l.Sandboxes, l.Snapshots, l.Volumes, l.Templates, l.Requests) < 0, l.Timeout < 0,
		min(l.Upload, l.Disk) < 0:
		return errors.New("a limit is negative")
	case l.Disk < mebibyte:
		return fmt.Errorf("the limit on a key's disk is %d bytes; give it a unit, as in 100GiB", l.Disk)
	}
	for _, pattern := range o.Ceiling.Images {
		if !imagePattern.MatchString(pattern) {
			return fmt.Errorf("the ceiling's image %q is not NAME[:TAG], NAME:*, PREFIX/* or *", pattern)
		}
	}
	return o.Ceiling.policy().Check()
}

// allowsImage reports whether one of c.Images matches an image.
func (c Ceiling) allowsImage(image string) bool {
	return slices.ContainsFunc(c.Images, func(pattern string) bool {
		prefix, hasWildcard := strings.CutSuffix(pattern, "*")
		rest, matches := strings.CutPrefix(image, prefix)
		switch {
		case !hasWildcard:
			return image == pattern
		case strings.HasSuffix(prefix, ":"):
			// With a slash the "tag" would be a port, and the name a host.
			return image+":" == prefix || matches && !strings.Contains(rest, "/")
		}
		return matches
	})
}

func (c Ceiling) policy() egress.Policy { return egress.Policy{Allow: c.Allow, AllowAll: c.AllowAll} }
