"""What trees and matchings share: each item takes one arc, and the energy is a sum over the arcs and their labels."""
