"""Images, known everywhere by their digest.

In a message an image is a *marker*, `<image:DIGEST>`. In token ids it is a run of *stand-ins*, which lie above every
vocabulary and begin by spelling the digest. So whatever compares texts or ids also tells images apart, and only the
model turns stand-ins back into pixels.
"""
