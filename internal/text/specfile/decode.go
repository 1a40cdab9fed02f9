// Package specfile reads YAML and JSON files as people really save them.
package specfile

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/sandbox/sandbox"
)

// Load fills a struct that has yaml tags. An unknown key is an error.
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
	if err := decode(data, into); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

func decode(data []byte, into any) error {
	if len(data) > maxFile {
		return fmt.Errorf("%w: larger than %d MiB", sandbox.ErrLimit, maxFile>>20)
	}
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return err
	}
	if data, err = jsonAsYAML(data); err != nil {
		return err
	}
	var document, extra yaml.Node
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
		return errors.New("it is empty")
	} else if err != nil {
		return explainSyntax(data, err)
	}
	if err := decoder.Decode(&extra); err == nil && extra.Content[0].Tag != "!!null" {
		return fmt.Errorf("line %d: a second document", extra.Line)
	} else if err != nil && !errors.Is(err, io.EOF) {
		return explainSyntax(data, err)
	}
	root := document.Content[0]
	if err := cmp.Or(checkVersion(root), checkSize(root)); err != nil {
		return err
	}
	if err := checkKeys(root, reflect.TypeOf(into)); err != nil {
		return err
	}
	return tidy(document.Decode(into))
}

var unmarshaler = reflect.TypeFor[yaml.Unmarshaler]()

// checkKeys also checks each node's shape, so that errors name no Go type.
func checkKeys(node *yaml.Node, t reflect.Type) error {
	for t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	node = resolve(node)
	want, shape := yaml.ScalarNode, "a single value"
	switch t.Kind() {
	case reflect.Struct, reflect.Map:
		want, shape = yaml.MappingNode, "keys and values"
	case reflect.Slice:
		want, shape = yaml.SequenceNode, "a list"
	}
	switch {
	case node.Tag == "!!null", t.Kind() != reflect.Struct && reflect.PointerTo(t).Implements(unmarshaler):
		return nil
	case node.Kind != want:
		return fmt.Errorf("line %d: expected %s", node.Line, shape)
	case t.Kind() == reflect.Bool && node.Decode(new(bool)) != nil:
		return fmt.Errorf("line %d: expected true or false, without quotes", node.Line)
	case t.Kind() == reflect.Struct:
		return checkFields(node, t)
	}
	for i, child := range node.Content {
		if want == yaml.SequenceNode || i%2 == 1 && node.Content[i-1].Tag != "!!merge" {
			if err := checkKeys(child, t.Elem()); err != nil {
				return err
			}
		}
	}
	return nil
}

func checkFields(node *yaml.Node, t reflect.Type) error {
	var known []string
	var types []reflect.Type
	for _, field := range reflect.VisibleFields(t) {
		if field.IsExported() && !field.Anonymous {
			known, types = append(known, field.Tag.Get("yaml")), append(types, field.Type)
		}
	}
	for pair := range slices.Chunk(node.Content, 2) {
		key := pair[0]
		i := slices.Index(known, key.Value)
		if i < 0 {
			return fmt.Errorf("line %d: unknown key %.60q; the nearest is %q", key.Line, key.Value, nearest(key.Value, known))
		}
		if err := checkKeys(pair[1], types[i]); err != nil {
			return err
		}
	}
	return nil
}

func nearest(word string, known []string) string {
	word = strings.ToLower(word[:min(len(word), 60)])
	return slices.MinFunc(known, func(a, b string) int {
		return distance(word, strings.ToLower(a)) - distance(word, strings.ToLower(b))
	})
}

// distance counts the single-letter edits between two words.
func distance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
