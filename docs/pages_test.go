package docs

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return strings.ReplaceAll(string(text), "\r\n", "\n")
}

func pages(t *testing.T) []string {
	here, err := filepath.Glob("*.md")
	require.NoError(t, err)
	above, err := filepath.Glob("../*.md")
	require.NoError(t, err)
	return append(here, above...)
}

var fenced = regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```$")

// eachBlock runs a subtest for each fenced block in a language.
func eachBlock(t *testing.T, language string, test func(t *testing.T, block string)) {
	found := 0
	for _, page := range pages(t) {
		for i, block := range fenced.FindAllStringSubmatch(read(t, page), -1) {
			if block[1] == language {
				found++
				t.Run(fmt.Sprint(filepath.Base(page), "#", i+1), func(t *testing.T) { test(t, block[2]) })
			}
		}
	}
	assert.NotZero(t, found)
}

func anchors(text string) (all []string) {
	headings := regexp.MustCompile(`(?m)^#+ (.*)$`)
	for _, heading := range headings.FindAllStringSubmatch(fenced.ReplaceAllString(text, ""), -1) {
		plain := regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(heading[1]), "")
		all = append(all, strings.ReplaceAll(plain, " ", "-"))
	}
	return all
}

func TestLinksLeadSomewhere(t *testing.T) {
	for _, page := range pages(t) {
		links := regexp.MustCompile(`\]\(([^):#]*)#?([\w-]*)\)`)
		for _, link := range links.FindAllStringSubmatch(fenced.ReplaceAllString(read(t, page), ""), -1) {
			target := page
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
			}
			if _, err := os.Stat(target); assert.NoError(t, err, page) && link[2] != "" {
				assert.Contains(t, anchors(read(t, target)), link[2], "%s links to %s", page, target)
			}
		}
	}
}

func TestTheReadmeListsEveryPage(t *testing.T) {
	readme := read(t, "../README.md")
	for _, page := range pages(t) {
		if page != filepath.FromSlash("../README.md") {
			assert.True(t, strings.Contains(readme, filepath.Base(page)+")"), page)
		}
	}
}

func TestTheMakeTargetsThatAreNamedExist(t *testing.T) {
	makefile := read(t, "../Makefile")
	for _, page := range pages(t) {
		targets := regexp.MustCompile("(?m)(?:^|`)make ([a-z][\\w-]+)(?:`| +#| [A-Z]+=)")
		for _, named := range targets.FindAllStringSubmatch(read(t, page), -1) {
			assert.True(t, strings.Contains(makefile, "\n"+named[1]+":"), "%s names %s", page, named[1])
		}
	}
}
