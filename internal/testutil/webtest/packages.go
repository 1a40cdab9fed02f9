package webtest

import (
	"archive/zip"
	"bytes"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

// Zip returns a zip archive of files, which maps names to contents.
func Zip(t testing.TB, files map[string]string) string {
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	for name, text := range files {
		file, err := w.Create(name)
		require.NoError(t, err)
		fmt.Fprint(file, text)
	}
	require.NoError(t, w.Close())
	return archive.String()
}

// PythonIndex returns the files of a Python package index at the URL path dir, by their paths. The index has one
// module, "greeting", whose code is source.
func PythonIndex(t testing.TB, dir, source string) map[string]string {
	const wheel = "greeting-1.0-py3-none-any.whl"
	return map[string]string{
		dir + "/greeting/": `<!DOCTYPE html><a href="` + wheel + `">` + wheel + `</a>`,
		dir + "/greeting/" + wheel: Zip(t, map[string]string{
			"greeting.py": source, "greeting-1.0.dist-info/RECORD": "",
			"greeting-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
			"greeting-1.0.dist-info/WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		}),
	}
}
