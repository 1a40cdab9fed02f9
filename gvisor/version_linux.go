package gvisor

import (
	"context"
	"fmt"
	"regexp"
	"strings"

	"github.com/sandbox/sandbox/internal/engine/container"
)

const (
	// oldestRelease is the date of the oldest release that is supported.
	oldestRelease = "20251215"
	// firstWithAttributes and firstWithResizeSignal are the first releases whose guests can set extended attributes on
	// the host's files, and get SIGWINCH from a terminal.
	firstWithAttributes, firstWithResizeSignal = "20260520", "20260608"
	// install is the remedy for a runsc that is absent or old.
	install = "run `sandbox install gvisor`, or put a current release of gVisor on PATH"
)

var (
	// releaseDate matches the date in the version of a release, a Go module or Debian's package.
	releaseDate = regexp.MustCompile(`\b20\d{6}`)
	// flagName matches each flag in the output of `runsc flags`.
	flagName = regexp.MustCompile(`(?m)^  --?([\w-]+)`)
)

// isBefore reports whether runsc is older than the release of a date, for what has no flag to look for. A build without
// a date counts as older, unless it has a flag that came later still.
func isBefore(traits container.Traits, date string) bool {
	return releaseDate.FindString(traits.Version) < date && !traits.Has(exactTimes)
}

// inspect is [container.Runtime.Inspect]. The options that it returns are runsc's flags.
func inspect(ctx context.Context, binary string) (traits container.Traits, err error) {
	output, err := container.Output(ctx, binary, "--version")
	if err != nil {
		return traits, err
	}
	first, _, _ := strings.Cut(output, "\n")
	version, ok := strings.CutPrefix(first, "runsc version ")
	if !ok {
		return traits, fmt.Errorf("%s is not runsc: --version prints %.80q", binary, first)
	}
	traits.Version = "runsc " + version
	if output, err = container.Output(ctx, binary, "flags"); err != nil {
		return traits, err
	}
	for _, match := range flagName.FindAllStringSubmatch(output, -1) {
		traits.Options = append(traits.Options, match[1])
	}
	// A build without a date is judged by the newest flag that every supported release has.
	date := releaseDate.FindString(version)
	if date != "" && date < oldestRelease || !traits.Has("allow-suid") {
		return traits, fmt.Errorf("%s is version %.80s, and the oldest that works is release-%s.0",
			binary, version, oldestRelease)
	}
	return traits, nil
}
