// Package specfile reads the YAML and JSON files of the sandbox command: a spec file, which describes one
// sandbox, and a server file, which configures `sandbox serve`. Each type here is the written form of a type
// of the library. Errors name the file's lines and keys, and never a Go type.
package specfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"go.yaml.in/yaml/v3"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/text/decode"
)

// Load reads the file at path into a struct that has yaml tags. An unknown key is an error.
func Load(path string, into any) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFile+1))
	if err != nil {
		return err
	}
	if err := unmarshal(data, into); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// unmarshal checks the version and the size of a file's contents, and then decodes them strictly.
func unmarshal(data []byte, into any) error {
	if len(data) > maxFile {
		return fmt.Errorf("%w: the file is larger than %d MiB", sandbox.ErrLimit, maxFile>>20)
	}
	data, err := jsonAsYAML([]byte(decode.Text(data)))
	if err != nil {
		return err
	}
	root, err := parseDocument(data)
	if err != nil {
		return err
	}
	if err := checkVersion(root); err != nil {
		return err
	}
	if err := checkSize(root); err != nil {
		return err
	}
	// The text is parsed again because only a Decoder, and not a Node, can refuse unknown keys.
	strict := yaml.NewDecoder(bytes.NewReader(data))
	strict.KnownFields(true)
	if err := strict.Decode(into); err != nil {
		return withoutGoTypes(err)
	}
	return nil
}

// parseDocument returns the root of the only document in data. An empty second document is allowed,
// since a file may end with "---".
func parseDocument(data []byte) (*yaml.Node, error) {
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	var first, second yaml.Node
	err := decoder.Decode(&first)
	if errors.Is(err, io.EOF) {
		return nil, errors.New("the file is empty")
	}
	if err != nil {
		return nil, syntaxError(err)
	}
	err = decoder.Decode(&second)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, syntaxError(err)
	}
	if err == nil && second.Content[0].Tag != "!!null" {
		return nil, fmt.Errorf("line %d: a second document", second.Line)
	}
	return first.Content[0], nil
}
