package docs

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

var update = flag.Bool("update", false, "write the table of capabilities again")

func capabilityTable(t *testing.T) string {
	engines := []string{
		"firecracker", "gvisor", "gvisor rootless", "runc", "runc rootless", "wasm", "kubernetes", "kubernetes-gvisor",
	}
	var table strings.Builder
	row := func(first string, cell func(engine string) string) {
		table.WriteString("| " + first + " |")
		for _, engine := range engines {
			fmt.Fprintf(&table, " %s |", cell(engine))
		}
		table.WriteString("\n")
	}
	row("Feature", func(engine string) string { return strings.Replace(engine, " rootless", ", no root", 1) })
	row("---", func(string) string { return "---" })
	row("Persistence", func(engine string) string { return testenv.RequiredPersistence[engine].String() })
	features := regexp.MustCompile(`Feature = "(.*)"`)
	for _, declared := range features.FindAllStringSubmatch(read(t, "../provider/capabilities.go"), -1) {
		row("`"+declared[1]+"`", func(engine string) string {
			if slices.Contains(strings.Fields(strings.Trim(fmt.Sprint(testenv.RequiredFeatures[engine]), "[]")), declared[1]) {
				return "yes"
			}
			return ""
		})
	}
	return strings.ReplaceAll(table.String(), "  |", " |")
}

func TestTheCapabilitiesAreThoseThatTheEnginesDeclare(t *testing.T) {
	page := read(t, "engines.md")
	shown := regexp.MustCompile(`(?m)^\| Feature \|.*\n(\|.*\n)+`).FindString(page)
	if *update {
		require.NoError(t, os.WriteFile("engines.md", []byte(strings.Replace(page, shown, capabilityTable(t), 1)), 0o644))
		return
	}
	assert.Equal(t, capabilityTable(t), shown, "run `go test ./docs -update`")
}
