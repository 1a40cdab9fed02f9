//go:build linux

package supervisor

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAnotherReleasesPlanIsRefused(t *testing.T) {
	for _, text := range []string{`{"Version": 2}`, `{"FirstID": 1}`, `{"Version": 1, "Later": true}`, `{"Version": 1, "Jail": {"Later": true}}`} {
		_, err := readPlan(strings.NewReader(text))
		assert.ErrorContains(t, err, "another release", text)
	}
	plan, err := readPlan(strings.NewReader(`{"Version": 1, "FirstID": 7}`))
	assert.NoError(t, err)
	assert.Equal(t, 7, plan.FirstID)
}
