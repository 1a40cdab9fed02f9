package webtest

import (
	"archive/zip"
	"bytes"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

// Zip returns an archive of texts, by name.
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

// PythonIndex returns, by path, the files of an index that has one module, "greeting".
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
