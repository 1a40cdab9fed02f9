package search

import (
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/provider"
)

// slowly is what a scanner must find.
func slowly(text string, s provider.Search) (found []provider.Match) {
	pattern := regexp.MustCompile(s.Text)
	var lines []string
	for line := range strings.Lines(text) {
		lines = append(lines, strings.TrimSuffix(strings.TrimSuffix(line, "\n"), "\r"))
	}
	matches := make([]bool, len(lines))
	for i, line := range lines {
		matches[i] = pattern.MatchString(line)
	}
	for i, line := range lines {
		if slices.Contains(matches[max(0, i-s.Context):min(len(lines), i+s.Context+1)], true) {
			found = append(found, provider.Match{Line: i + 1, Text: line, IsContext: !matches[i]})
		}
	}
	return found
}

func TestAScannerFindsWhatALineByLineSearchDoes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	words := []string{"alpha", "Beta", "BETA", "ta\u212a", "tak", "é", "É", "\xff", " ", "x1", "\n", "\n", "\r\n"}
	patterns := []string{
		"alpha", "(?i)beta", "(?i)tak", "(?i)é", "^Beta$", "alpha|x\\d", "(alpha)+Beta?", "a.*BETA", "^$", `\d`, "\uFFFD",
		"alpha alpha|(?i:beta) x1", "(?:tak)?x1 ",
	}
	for round := range 40 * len(patterns) {
		size := random.IntN(300)
		if round%(10*len(patterns)+1) == 0 {
			size = 2*bufferSize + size
		}
		var text strings.Builder
		for text.Len() < size {
			text.WriteString(words[random.IntN(len(words))])
		}
		s := provider.Search{Text: patterns[round%len(patterns)], Context: random.IntN(3)}
		var found []provider.Match
		require.NoError(t, newScanner(s).scan(t.Context(), strings.NewReader(text.String()), func(m provider.Match) error {
			found = append(found, m)
			return nil
		}))
		require.True(t, slices.Equal(slowly(text.String(), s), found), "%+v in %.300q", s, text.String())
	}
}
