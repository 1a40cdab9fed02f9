package exampletest

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/gittest"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
)

// ModelKey is the API key that a [Job]'s mock model accepts.
const ModelKey = "dummy-model-key"

// A Job is a Python project whose test fails, with an index at mirror.test that has
// its dependency, and a model at llm.test that knows the fix.
type Job struct {
	*webtest.Server
	Checkout string
}

// NewJob creates the project and starts the mocks. The checkout has a .env file, which the project's test must not
// find.
func NewJob(t *testing.T) Job {
	t.Setenv("GIT_CONFIG_GLOBAL", os.DevNull)
	j := Job{Checkout: t.TempDir()}
	gittest.Shell(t, j.Checkout, `
		echo greeting >requirements.txt
		echo 'WORD = "wrong"' >main.py
		printf '%s\n' 'import os, unittest, main' 'class T(unittest.TestCase):' '    def test(self):' \
			'        self.assertEqual((main.WORD, os.path.exists(".env")), ("hello", False))' >test_main.py
		git init -q && git add . && git -c user.name=test -c user.email=test@example.test commit -qm first
		echo TOKEN=dummy-in-dot-env >.env`)
	index := webtest.PythonIndex(t, "/simple", `WORD = "hello"`)
	j.Server = webtest.Start(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		text, found := index[r.URL.Path]
		switch {
		case r.Host == "mirror.test" && found:
			fmt.Fprint(w, text)
		case r.Host == "llm.test" && r.Header.Get("X-Api-Key") == ModelKey:
			fmt.Fprint(w, `{"model": "small-1", "content": [{"text": "from greeting import WORD\n"}], `+
				`"usage": {"input_tokens": 31, "output_tokens": 6}}`)
		default:
			http.NotFound(w, r)
		}
	}), "mirror.test", "llm.test")
	return j
}

// AssertFixedBy checks that the checkout is untouched, and that git applies the fix from a patch.
func (j Job) AssertFixedBy(t *testing.T, patch string) {
	assert.Equal(t, "?? .env\n", gittest.Shell(t, j.Checkout, "git status --porcelain"))
	status := gittest.Shell(t, j.Checkout, "git apply '"+patch+"' && git status --porcelain")
	assert.Equal(t, " M main.py\n?? .env\n", status)
	text, err := os.ReadFile(filepath.Join(j.Checkout, "main.py"))
	require.NoError(t, err)
	assert.Equal(t, "from greeting import WORD\n", string(text))
}
